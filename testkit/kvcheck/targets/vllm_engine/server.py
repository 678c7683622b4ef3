"""vLLM's `LLMEngine` as a server. Its loop runs here, a step at a time, so that a case always does the same."""

import copy
import gc
import mmap
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import KVTransferConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core import kv_cache_planning
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP
from kvcheck.targets.vllm.layers import bytes_of_a_block
from kvcheck.targets.vllm.resting import come_to_rest, reset_the_cache
from kvcheck.targets.vllm_engine.seeing import with_images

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
        gc.freeze()  # as vLLM does once it has started. Until then it collects often, which would take seconds
        self.engine = LLMEngine.from_engine_args(EngineArgs(**given, distributed_executor_backend=executor))
        self._idles, self.preempts, self.n_steps = idles, preempts, 0
        self._refusals: list[Update] = []

    def takes(self, query: Query) -> bool:
        return len(query.prompt) < int(self.engine.model_config.max_model_len)

    def send(self, query: Query) -> None:
        if not self.takes(query):
            self._refusals.append(Update(query.id, refusal="the prompt is as long as the context"))
            return
        sampling = SamplingParams(**SAMPLING, **sampling_of(query), output_kind=RequestOutputKind.DELTA)
        prompt = with_images(prompt_of(query), query.images) if query.images else prompt_of(query)
        self.engine.add_request(query.id, prompt, sampling, priority=query.priority)

    def step(self) -> list[Update]:
        updates, self._refusals = [*self._refusals, *self._step()], []
        if self._idles and not self.engine.has_unfinished_requests():
            updates += come_to_rest(self.engine.engine_core.engine_core, self._step)
        return updates

    def _step(self) -> Iterator[Update]:
        self.n_steps += 1
        for output in self.engine.step():
            for each in output.outputs:
                tokens = [*map(_token, each.token_ids, each.logprobs or ())]
                yield Update(output.request_id, tokens, each.index, output.num_cached_tokens, each.finished())

    def abort(self, id: str) -> None:
        self.engine.abort_request([id])

    def reset(self) -> None:
        reset_the_cache(self.engine, self.preempts)

    def counts(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self.engine.engine_core.shutdown()


def _token(id: int, logprobs: Mapping[int, Any]) -> Token:
    top = sorted((each.logprob for each in logprobs.values()), reverse=True)
    return Token(id, logprobs[id].logprob, tuple(top[:N_TOP]))
