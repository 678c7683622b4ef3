"""vLLM's `LLMEngine` as a server. Its loop runs here, a step at a time, so that a case always does the same."""

import copy
import mmap
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core import kv_cache_planning
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvcheck import Declined, Query, Stuck, Token, Update
from kvcheck.ext import N_TOP
from kvcheck.targets.vllm.layers import bytes_of_a_block

STEPS_TO_IDLE = 200
SAMPLING = {"logprobs": N_TOP, "ignore_eos": True, "detokenize": False}


def sampling_of(query: Query) -> dict[str, Any]:
    """Arguments of `SamplingParams`, beside `SAMPLING`."""
    samples = query.seed is not None or query.n > 1
    sampling: dict[str, Any] = {"max_tokens": query.max_tokens}
    sampling |= {"n": query.n, "seed": query.seed or 0} if samples else {"temperature": 0}
    return sampling if query.cache else sampling | {"skip_reading_prefix_cache": True}


def prompt_of(query: Query) -> dict[str, Any]:
    return {"prompt_token_ids": list(query.prompt), **({"cache_salt": query.salt} if query.salt else {})}


def _sizing(arguments: dict[str, Any], n_spare_blocks: int, n_offloaded: int) -> Any:
    class Sizing(UniProcExecutor):  # type: ignore[misc]
        """Adds the two arguments that depend on how vLLM groups the layers."""

        def determine_available_memory(self) -> Any:
            config = self.vllm_config
            groups = kv_cache_planning.get_global_kv_cache_groups(config, self.get_kv_cache_layer_configs())
            fewest = 1 + sum(group.max_allocated_blocks_per_request(config) for group in groups)  # and the null block
            arguments["num_gpu_blocks_override"] = config.cache_config.num_gpu_blocks_override = fewest + n_spare_blocks
            return super().determine_available_memory()

        def initialize_from_config(self, caches: Any) -> None:
            if transfer := self.vllm_config.kv_transfer_config:
                extra = transfer.kv_connector_extra_config
                chunk = extra.get("blocks_per_chunk", 1) * bytes_of_a_block(caches[0])
                extra["cpu_bytes_to_use"] = n_offloaded * -(-chunk // mmap.PAGESIZE) * mmap.PAGESIZE
                arguments["kv_transfer_config"]["kv_connector_extra_config"] = dict(extra)
            super().initialize_from_config(caches)

    return Sizing


class EngineServer:
    def __init__(
        self, arguments: Mapping[str, Any], n_spare_blocks: int, n_offloaded: int, idles: bool, preempts: bool
    ) -> None:
        """`arguments` are those of `EngineArgs`. With `preempts`, a reset takes the blocks of running requests."""
        self.arguments = dict(arguments)
        """With which a plain engine is the same as this one."""
        given = copy.deepcopy(self.arguments)
        if transfer := given.get("kv_transfer_config"):
            given["kv_transfer_config"] = KVTransferConfig(**transfer)
        executor = _sizing(self.arguments, n_spare_blocks, n_offloaded)
        self.engine = LLMEngine.from_engine_args(EngineArgs(**given, distributed_executor_backend=executor))
        self._core = self.engine.engine_core.engine_core
        self._idles, self.preempts, self.n_steps = idles, preempts, 0
        self._refusals: list[Update] = []

    def takes(self, query: Query) -> bool:
        return len(query.prompt) < int(self.engine.model_config.max_model_len)

    def send(self, query: Query) -> None:
        if not self.takes(query):
            self._refusals.append(Update(query.id, refusal="the prompt is as long as the context"))
            return
        sampling = SamplingParams(**SAMPLING, **sampling_of(query), output_kind=RequestOutputKind.DELTA)
        self.engine.add_request(query.id, prompt_of(query), sampling, priority=query.priority)

    def step(self) -> list[Update]:
        updates, self._refusals = [*self._refusals, *self._step()], []
        n_steps = 0
        while self._idles and not self.engine.has_unfinished_requests() and self._has_work():
            updates += self._step()
            if (n_steps := n_steps + 1) > STEPS_TO_IDLE:
                raise Stuck("every request has ended, but the engine does not come to rest")
        return updates

    def _has_work(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def _step(self) -> Iterator[Update]:
        self.n_steps += 1
        for output in self.engine.step():
            for each in output.outputs:
                tokens = [*map(_token, each.token_ids, each.logprobs or ())]
                yield Update(output.request_id, tokens, each.index, output.num_cached_tokens, each.finished())

    def abort(self, id: str) -> None:
        self.engine.abort_request([id])

    def reset(self) -> None:
        try:
            done = self.engine.reset_prefix_cache(self.preempts, reset_connector=True)
        except RuntimeError as error:
            if "not supported yet" not in str(error):
                raise
            done = False
        if not done:
            raise Declined("some blocks are in use")

    def counts(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self.engine.engine_core.shutdown()


def _token(id: int, logprobs: Mapping[int, Any]) -> Token:
    top = sorted((each.logprob for each in logprobs.values()), reverse=True)
    return Token(id, logprobs[id].logprob, tuple(top[:N_TOP]))
