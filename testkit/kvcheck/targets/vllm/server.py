"""vLLM's engine core as a server. Its loop runs here, a step at a time, so that a case always does the same."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager, compute_mm_encoder_budget
from vllm.v1.engine import EngineCoreRequest, FinishReason, core

from kvcheck import Query, Token, Update
from kvcheck.ext import STOP, Breach, Completion, Slots
from kvcheck.targets.vllm.asking import call
from kvcheck.targets.vllm.executor import Executor, Machine
from kvcheck.targets.vllm.memory import Block
from kvcheck.targets.vllm.resting import come_to_rest, has_work, reset_the_cache

core.freeze_gc_heap = functools.cache(core.freeze_gc_heap)  # once is enough, and it takes longer than a case

_STALE = "what was computed before a reset"


@dataclass(frozen=True, kw_only=True)
class Habits:
    """How the server is used."""

    idles: bool = True
    """Whether, when every request has ended, its work comes to rest before the next arrives."""
    stop_token: bool = False
    """Whether requests end with a stop token, which the scheduler cannot foresee, and not at their limit."""
    reset_running_requests: bool = False


class VllmServer:
    def __init__(self, config: Any, machine: Machine, habits: Habits) -> None:
        self._config, self._habits = config, habits
        self._slots = Slots()
        self._texts = self._slots.completions
        self._n_seen: dict[str, int] = {}
        """For each completion that is open, how many of its tokens the client has."""
        self._refusals: list[Update] = []
        self._adapters: dict[str, Any] = {}
        self._executor = Executor(config, machine, self._slots)
        self._core = core.EngineCore(config, lambda config: self._executor, False)
        # For a model that takes images, the scheduler would learn their size from the model's processor.
        scheduler = self._core.scheduler
        budget, cache_size = compute_mm_encoder_budget(config.scheduler_config, {"image": machine.largest_image})
        scheduler.max_num_encoder_input_tokens = budget
        create = getattr(EncoderCacheManager, "create_manager", EncoderCacheManager)
        scheduler.encoder_cache_manager = call(create, cache_size=cache_size, vllm_config=config)

    def send(self, query: Query) -> None:
        """vLLM's front end makes a request of each completion [engine/parallel_sampling.py]."""
        if len(query.prompt) >= self._config.model_config.max_model_len:
            self._refusals.append(Update(query.id, refusal="the prompt is as long as the context"))
            return
        if query.adapter is not None and query.adapter not in self._adapters:
            self._adapters[query.adapter] = LoRARequest(query.adapter, len(self._adapters) + 1, "adapter")
        for index in range(query.n):
            id = f"{index}_{query.id}"
            self._texts[id], self._n_seen[id] = (
                Completion(query, index, stops=self._habits.stop_token),
                len(query.prompt),
            )
            self._core.add_request(*self._core.preprocess_add_request(self._request(id, query)))

    def _request(self, id: str, query: Query) -> Any:
        room = self._config.model_config.max_model_len - len(query.prompt)
        sampling = SamplingParams(
            max_tokens=room if self._habits.stop_token else min(query.max_tokens, room),
            stop_token_ids=[STOP],
            skip_reading_prefix_cache=not query.cache,
        )
        images = [
            MultiModalFeatureSpec(
                data=MultiModalKwargsItem(),
                modality="image",
                identifier=f"{picture}-{length}",
                mm_position=PlaceholderRange(start, length),
            )
            for start, length, picture in query.images
        ]
        return EngineCoreRequest(
            request_id=id,
            prompt_token_ids=list(query.prompt),
            mm_features=images,
            sampling_params=sampling,
            pooling_params=None,
            arrival_time=float(len(self._texts)),
            lora_request=self._adapters.get(query.adapter or ""),
            cache_salt=query.salt,
            data_parallel_rank=None,
            priority=query.priority,
        )

    def step(self) -> list[Update]:
        updates, self._refusals = [*self._refusals, *self._step()], []
        if self._habits.idles and not self._n_seen:
            updates += come_to_rest(self._core, self._step)
        is_idle = not has_work(self._core) and self._executor.connector.transfers.are_over
        if is_idle and (usage := self._core.scheduler.kv_cache_manager.usage):
            raise Breach("blocks are in use while the engine is idle", f"They are {usage:.0%} of the pool.")
        return updates

    def _step(self) -> Iterator[Update]:
        """[engine/core.py: _process_engine_step]"""
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        for each in (outputs or {}).values():
            yield from (self._update(output) for output in each.outputs if output.request_id in self._n_seen)

    def _update(self, output: Any) -> Update:
        id, tokens = output.request_id, output.new_token_ids
        text, start = self._texts[id], self._n_seen[id]
        self._n_seen[id] += len(tokens)
        if list(tokens) != text.tokens[start : self._n_seen[id]]:
            detail = f"From position {start}, request {text.query.id} got {tokens}, and not {text.tokens[start:]}."
            raise Breach("a request is given tokens that were not sampled for it there", detail, text.query.id)
        if output.finish_reason is FinishReason.ERROR:
            if id not in self._executor.connector.failed:
                raise Breach("a request ends in an error, though none of its loads failed", "", text.query.id)
            self.abort(text.query.id)
            return Update(text.query.id, refusal="a load failed")
        if output.finished:
            del self._n_seen[id]
        reused = output.prefill_stats and output.prefill_stats.num_cached_tokens
        runner = self._executor.runner
        computed = None if id in runner.preempted or id in self._executor.connector.failed else runner.n_computed[id]
        return Update(text.query.id, [*map(Token, tokens)], text.index, reused, output.finished, computed=computed)

    def abort(self, id: str) -> None:
        for each in [each for each in self._n_seen if self._texts[each].query.id == id]:
            del self._n_seen[each]
            self._core.abort_requests([each])

    def reset(self) -> None:
        """As after a change of weights: nothing that was computed before may be read again."""
        reset_the_cache(self._core, self._habits.reset_running_requests)
        self._executor.memory.spoil(_STALE)
        host = self._executor.connector.transfers.host
        host.update({id: Block(_STALE) for id in host})

    def counts(self) -> Mapping[str, int]:
        return self._slots.counts() + self._executor.runner.counts + self._executor.connector.counts

    def close(self) -> None:
        self._core.scheduler.shutdown()
        self._executor.connector.close()
