"""The worker's halves of the CPU offloading connectors, as the runner calls them [worker/gpu/kv_connector.py]."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

from kvcheck.ext import Breach
from kvcheck.targets.vllm.asking import call
from kvcheck.targets.vllm.memory import Block, Memory
from kvcheck.targets.vllm.transfers import Link, Transfers


class Connector:
    """By itself, it stands for none."""

    def __init__(self, memory: Memory, link: Link) -> None:
        self.transfers = Transfers(memory, link)
        self.counts: Counter[str] = Counter()
        self.failed: set[str] = set()
        """The requests that have had a load fail."""
        self.last_awaited = 0
        """The device may still be running the steps after this one."""
        self._memory = memory
        self._orders: Any = None
        self._has_loaded = False

    def take(self, output: Any) -> None:
        self._orders, self._has_loaded = output.kv_connector_metadata, False

    def flush(self) -> None:
        """`handle_preemptions`: wait for the transfers whose blocks are about to be reused."""

    def start_loads(self) -> None:
        if not self._has_loaded:
            self._has_loaded = True
            self._start_load_kv()

    def await_layers(self) -> None:
        """`wait_for_layer_load`, of each layer."""

    def post_forward(self) -> Any:
        return None

    def close(self) -> None: ...

    def _start_load_kv(self) -> None: ...


class NativeConnector(Connector):
    """[../distributed/kv_transfer/kv_connector/v1/offloading/worker.py]

    Its transfers wait for the device's earlier work [kv_offload/cpu/gpu_worker.py: transfer_async].
    """

    def __init__(self, memory: Memory, link: Link, blocks_per_chunk: int) -> None:
        super().__init__(memory, link)
        self._blocks_per_chunk = blocks_per_chunk
        self._deferred: dict[int, Any] = {}
        """Stores, which start a step after they are ordered."""
        self._as_ordered: dict[int, list[Block]] = {}
        self._loading: dict[int, str] = {}

    def flush(self) -> None:
        flushed = self._orders.jobs_to_flush or ()
        self._deferred |= {id: job for id, job in self._orders.store_jobs.items() if id in flushed}
        for id, job in self._deferred.items():
            transfer = self.transfers.start(id, self._pairs(job.src_spec, job.dst_spec), is_store=True, may_fail=True)
            if id in flushed:  # to tell a store that comes too late from other wrong contents
                transfer.before = self._as_ordered.get(id, transfer.before)
        self._deferred = {id: job for id, job in self._orders.store_jobs.items() if id not in flushed}
        self.transfers.wait(lambda transfer: transfer.id in flushed)

    def _start_load_kv(self) -> None:
        for id, job in self._orders.load_jobs.items():
            pairs = [(host, device) for device, host in self._pairs(job.dst_spec, job.src_spec)]
            is_sync = getattr(job, "sync", False)
            transfer = self.transfers.start(id, pairs, is_store=False, may_fail=not is_sync)
            self.counts["restores"] += 1
            if is_sync:  # on a stream of its own
                self.transfers.end(transfer)
            else:
                self._loading[id] = job.req_id

    def post_forward(self) -> Any:
        blocks = self._memory.blocks
        self._as_ordered = {
            id: [blocks[each].copy() for each in job.src_spec.block_ids.tolist()] for id, job in self._deferred.items()
        }
        done, received, failed = OffloadingWorkerMetadata(), set(), set()
        for transfer in self.transfers.poll():
            call(OffloadingWorkerMetadata.mark_completed, self=done, job_id=transfer.id, success=not transfer.fails)
            self.counts["failed transfers"] += transfer.fails
            if request := self._loading.pop(transfer.id, None):
                received.add(request)
                if transfer.fails:
                    failed.add(request)
        self.failed |= failed
        report = done if done.completed_jobs else None
        return call(
            KVConnectorOutput, finished_recving=received or None, failed_recving=failed, kv_connector_worker_meta=report
        )

    def _pairs(self, device: Any, host: Any) -> list[tuple[int, int]]:
        """A host chunk holds several blocks, and a group may start inside one [kv_offload/pointer_utils.py]."""
        per_chunk, chunks = self._blocks_per_chunk, host.block_ids.tolist()
        places: list[int] = []
        n_chunks = 0
        for size, first in zip(device.group_sizes, device.block_indices, strict=True):
            if size:
                start = n_chunks * per_chunk + first % per_chunk
                places += range(start, start + size)
                n_chunks = places[-1] // per_chunk + 1
        if n_chunks != len(chunks):
            raise Breach("a transfer's chunks do not match its blocks", f"It has {len(chunks)}, and needs {n_chunks}.")
        blocks = [chunks[place // per_chunk] * per_chunk + place % per_chunk for place in places]
        return list(zip(device.block_ids.tolist(), blocks, strict=True))


class SimpleConnector(Connector):
    """[simple_kv_offload/worker.py]

    Its transfers end in order and cannot fail. Its loads do not wait for the device's earlier work.
    """

    def flush(self) -> None:
        self.transfers.wait(lambda transfer: self._orders.need_flush)

    def _start_load_kv(self) -> None:
        orders = self._orders
        if orders.load_cpu_blocks:
            pairs = zip(orders.load_cpu_blocks, orders.load_gpu_blocks, strict=True)
            transfer = self.transfers.start(orders.load_event, pairs, is_store=False)
            self.counts["restores"] += 1
            transfer.raced = {id for _, id in transfer.pairs if self._memory.written_at.get(id, 0) > self.last_awaited}

    def post_forward(self) -> Any:
        orders = self._orders
        if orders.store_gpu_blocks:
            pairs = zip(orders.store_gpu_blocks, orders.store_cpu_blocks, strict=True)
            self.transfers.start(orders.store_event, pairs, is_store=True)
        ended = self.transfers.poll()
        received = {id for each in ended if not each.is_store for id in orders.load_event_to_reqs.get(each.id, ())}
        stored = {each.id: 1 for each in ended if each.is_store}
        report = SimpleCPUOffloadWorkerMetadata(stored) if stored else None
        return KVConnectorOutput(finished_recving=received or None, kv_connector_worker_meta=report)
