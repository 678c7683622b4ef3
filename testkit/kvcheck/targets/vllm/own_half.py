"""Any connector's own worker half, called as the runner calls it [worker/gpu/kv_connector.py]."""

import time
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.forward_context import ForwardContext
from vllm.v1.outputs import KVConnectorOutput

from kvcheck.targets.vllm.asking import call
from kvcheck.targets.vllm.memory import Memory
from kvcheck.targets.vllm.offloading import Connector
from kvcheck.targets.vllm.transfers import Link


class OwnHalf(Connector):
    def __init__(self, memory: Memory, config: Any, cache: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(memory, Link())
        self._half = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        self._half.register_kv_caches(dict(tensors))
        self._layers = {name: SimpleNamespace(kv_cache=tensor) for name, tensor in tensors.items()}
        self._has_lost_blocks = False

    def take(self, output: Any) -> None:
        super().take(output)
        self._finished = output.finished_req_ids
        self._running = self._layers if output.total_num_scheduled_tokens else {}
        """The layers that this step runs."""

    def flush(self) -> None:
        self._half.handle_preemptions(self._orders)
        self._half.bind_connector_metadata(self._orders)

    def _start_load_kv(self) -> None:
        attention = {name: SimpleNamespace() for name in self._running} or None
        context = call(ForwardContext, no_compile_layers=self._layers, attn_metadata=attention, slot_mapping={})
        self._half.start_load_kv(context)

    def await_layers(self) -> None:
        for name in self._running:
            self._half.wait_for_layer_load(name)

    def post_forward(self) -> Any:
        half = self._half
        for name, layer in self._running.items():
            half.save_kv_layer(name, layer.kv_cache, SimpleNamespace())
        half.wait_for_save()
        sent, received, failed = self._ended()
        lost = half.get_block_ids_with_load_errors()
        report = half.build_connector_worker_meta()
        half.clear_connector_metadata()
        self._has_lost_blocks |= bool(lost)
        if received:  # a load's lost blocks may be reported before its end, and do not say whose they are
            suspects = received if self._has_lost_blocks else failed
            self.failed |= suspects
            self.counts.update({"restores": len(received), "failed transfers": len(suspects)})
            self._has_lost_blocks = False
        elif not self._running:
            time.sleep(0.001)  # for the connector's threads [engine/core.py: _process_engine_step]
        return call(
            KVConnectorOutput,
            finished_sending=sent or None,
            finished_recving=received or None,
            failed_recving=failed,
            invalid_block_ids=lost,
            kv_connector_worker_meta=report,
        )

    def _ended(self) -> tuple[set[str], set[str], set[str]]:
        """The requests whose stores have ended, those whose loads have, and those whose loads have failed."""
        if not hasattr(self._half, "get_transfer_results"):
            return (*self._half.get_finished(self._finished), set())  # type: ignore[return-value]
        results = self._half.get_transfer_results(self._finished)
        return results.finished_sending, results.finished_recving, results.failed_recving

    def close(self) -> None:
        self._half.shutdown()
