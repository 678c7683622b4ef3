"""SGLang's scheduler in its own event loop, which waits for kvcheck before each turn. This runs in a fork."""

import os
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP
from kvcheck.targets.sglang.sessions import Sessions

TURNS_TO_REST = 3
"""The overlapped loop learns a turn late that a request has ended, and HiCache that a transfer has."""
_NAMES_BEFORE_1_0 = {"max_device_loras": "max_loras_per_batch"}
_FILE_QUEUES = ("prefetch_queue", "prefetch_buffer", "prefetch_sync_queue", "backup_queue")


class Stepping:
    """Takes the place of the tokenizer's process: it makes the scheduler's inputs, and reads its outputs."""

    def __init__(
        self,
        line: Connection,
        scratch: str,
        *,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str],
        sessions: str,
        rests: bool,
    ) -> None:
        """`arguments` are those of `ServerArgs`. If it `rests`, it gets idle turns after the last answer, in which it
        looks for leaks. If not, the next request comes at once.
        """
        from sglang.srt.managers import scheduler
        from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
        from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver
        from sglang.srt.server_args import PortArgs, ServerArgs

        self._line, self._sessions = line, Sessions(sessions)
        self._updates: list[Update] = []
        self._counts: Counter[str] = Counter()
        self._ids: dict[str, str] = {}
        """By SGLang's ids. Those have one length, since an abort takes all that begin alike."""
        self._computed: Counter[str] = Counter()
        self._answered: set[str] = set()
        self._open: set[str] = set()
        self._rests, self._n_idle_turns = rests, 0

        tempfile.tempdir = scratch
        os.environ.update(environment)
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"  # in place of an open port
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = f"{scratch}/storage"
        SchedulerRequestReceiver._pull_raw_reqs = lambda _: self._exchange()
        SenderWrapper.send_output = lambda _, output, request=None: self._read(output)
        scheduler.create_load_snapshot_writer = lambda *_, **__: None  # it would leave a file in shared memory

        names = {} if hasattr(ServerArgs, "max_device_loras") else _NAMES_BEFORE_1_0
        args = ServerArgs(**{names.get(name, name): value for name, value in arguments.items()})
        args.resolve_once()
        args.check_server_args()
        scheduler.publish(args, role="scheduler", ranks=scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self._scheduler = scheduler.Scheduler(args, PortArgs.init_new(args))
        # With ignore_eos instead, it would reserve room for each whole answer, and never retract one.
        self._scheduler.model_config.hf_eos_token_id = set()
        self._adapters = {each.lora_name: each.lora_id for each in scheduler.get_lora().lora_paths or ()}
        self._run_batch, self._scheduler.run_batch = self._scheduler.run_batch, self._run_and_count

    def run(self) -> None:
        self._scheduler.run_event_loop()

    def _exchange(self) -> list[Any]:
        self._await_the_files()
        self._scheduler.session_controller._last_reap_time = 0  # a session that was closed in use waits for a timer
        self._n_idle_turns = 0 if self._open else self._n_idle_turns + 1
        if self._rests and 0 < self._n_idle_turns <= TURNS_TO_REST:
            return []
        self._line.send((self._updates, self._counts))
        self._updates = []
        return [each for order, argument in self._line.recv() for each in getattr(self, order)(argument)]

    def _await_the_files(self) -> None:
        """Until each of the file tier's threads waits for work, so that a case goes the same way every time."""
        if self._scheduler.enable_hicache_storage:
            queues = [getattr(self._scheduler.tree_cache.cache_controller, name) for name in _FILE_QUEUES]
            while not all(each.empty() and each.not_empty._waiters for each in queues * 2):
                time.sleep(0.0005)

    def send(self, query: Query) -> Iterator[Any]:
        from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
        from sglang.srt.sampling.sampling_params import SamplingParams

        self._ids[rid := f"{len(self._ids):06}"] = query.id
        query = query if query.cache else replace(query, salt=f"only {rid}")
        self._open.add(rid)
        self._n_idle_turns = 0
        sampling = SamplingParams(max_new_tokens=query.max_tokens, temperature=0 if query.seed is None else 1)
        sampling.normalize(None)
        turn = self._sessions.turn(rid, query)
        self._counts["continued sessions"] += len(turn.tokens) < len(query.prompt)
        yield from turn.first
        yield TokenizedGenerateReqInput(
            rid=rid,
            input_ids=array("q", turn.tokens),
            sampling_params=sampling,
            cache_salt=query.salt,
            lora_id=self._adapters[query.adapter] if query.adapter else None,
            priority=query.priority if self._scheduler.enable_priority_scheduling else None,
            return_logprob=True,
            logprob_start_len=-1,
            top_logprobs_num=N_TOP,
            stream=True,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
            **turn.fields,
        )

    def abort(self, id: str) -> Iterator[Any]:
        from sglang.srt.managers.io_struct import AbortReq

        rid = next(rid for rid, each in self._ids.items() if each == id)
        self._end(rid, is_whole=False)
        yield AbortReq(rid=rid)

    def reset(self, _: None) -> Iterator[Any]:
        from sglang.srt.managers.io_struct import ClearHiCacheReqInput, FlushCacheReqInput

        yield FlushCacheReqInput()
        if self._scheduler.enable_hicache_storage:  # a flush is not meant to reach the files
            yield ClearHiCacheReqInput()

    def _end(self, rid: str, *, is_whole: bool) -> None:
        if rid in self._open and is_whole:
            self._sessions.complete(rid)
        self._open.discard(rid)

    def _run_and_count(self, batch: Any, *more: Any, **named: Any) -> Any:
        if batch.forward_mode.is_extend():
            for request, length in zip(batch.reqs, batch.extend_lens, strict=True):
                if request not in (batch.decoding_reqs or ()):
                    self._computed[request.rid] += length
        return self._run_batch(batch, *more, **named)

    def _read(self, output: Any) -> None:
        match type(output).__name__:
            case "BatchTokenIDOutput":
                for row, rid in enumerate(output.rids):
                    self._updates.append(self._update(rid, output, row))
            case "AbortReq":
                self._end(output.rid, is_whole=False)
                self._updates.append(Update(self._ids[output.rid], refusal=_words(output.finished_reason)))
            case "FlushCacheReqOutput":
                self._counts["resets"] += output.success

    def _update(self, rid: str, output: Any, row: int) -> Update:
        end, id = output.finished_reasons[row], self._ids[rid]
        if end and end["type"] == "abort":
            self._end(rid, is_whole=False)
            return Update(id, refusal=_words(end))
        ids, logprobs = _ids_of(output, row), output.output_token_logprobs_val[row]
        tokens = [
            Token(*each) for each in zip(ids, logprobs, map(tuple, output.output_top_logprobs_val[row]), strict=True)
        ]
        self._sessions.extend(rid, ids)
        if rid in self._answered and not end:
            return Update(id, tokens)
        self._answered.add(rid)
        reused, sources, n_retractions = _statistics(output, row)
        if end:
            self._end(rid, is_whole=True)
            self._counts["preemptions"] += n_retractions
            self._counts["restores"] += bool(sources.get("host") or sources.get("storage"))
            self._counts["restores from files"] += bool(sources.get("storage"))
            if output.spec_verify_ct:
                n_drafts = output.spec_verify_ct[row] * (self._scheduler.server_args.speculative_num_draft_tokens - 1)
                self._counts["rejected drafts"] += n_drafts - output.spec_num_correct_drafts[row]
        computed = self._computed[rid] if end and not n_retractions else None
        return Update(id, tokens, reused=reused, computed=computed, ended=bool(end))


def _ids_of(output: Any, row: int) -> Sequence[int]:
    if hasattr(output, "output_ids_flat"):  # since 1.0
        return list(output.output_ids_flat[output.output_ids_offsets[row] : output.output_ids_offsets[row + 1]])
    return list(output.output_ids[row])


def _statistics(output: Any, row: int) -> tuple[int, Mapping[str, Any], int]:
    """Of a request's first or last output: the tokens that it reused, how many from each tier, and its retractions."""
    if hasattr(output, "request_stats"):  # since 1.0
        stats = output.request_stats[row]
        return stats.cached_tokens, stats.cached_tokens_details or {}, stats.retraction_count
    return output.cached_tokens[row], output.cached_tokens_details[row] or {}, output.retraction_counts[row]


def _words(end: Mapping[str, Any] | None) -> str:
    return str((end or {}).get("message") or "it was aborted")
