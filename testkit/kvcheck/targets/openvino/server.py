"""OpenVINO GenAI's continuous batching, a step at a time."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from kvcheck import Query, Token, Update
from kvcheck.ext import between_images, pixels_of

_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}
_IMAGE, _SIDE = "<start_of_image>", 32


@dataclass
class _Running:
    query: Query
    handle: Any
    n_steps: int = 0
    has_answered: bool = False


class OpenVinoServer:
    def __init__(
        self,
        model: str,
        scheduling: Mapping[str, Any],
        *,
        precision: str = "f32",
        draft: str = "",
        n_draft: int = 0,
        adapters: Mapping[str, tuple[str, float]] | None = None,
        sees: bool = False,
    ) -> None:
        """`model` and `draft` are exported folders. Without a `draft`, any drafts are looked up in the prompt.

        `adapters` has the file and the scale of each. A model that `sees` takes text, in which a token is a character.
        """
        self._scheduler = genai.SchedulerConfig()
        for name, value in scheduling.items():
            setattr(self._scheduler, name, value)
        properties: dict[str, Any] = {**_EXACT, "KV_CACHE_PRECISION": precision}
        self._drafting = {"num_assistant_tokens": n_draft} if n_draft else {}
        if draft:
            properties["draft_model"] = genai.draft_model(draft, "CPU", **properties)
        elif n_draft:
            properties["prompt_lookup"], self._drafting["max_ngram_size"] = True, 2
        loaded = {file: genai.Adapter(file) for file, _ in (adapters or {}).values()}
        self._adapters = {name: (loaded[file], scale) for name, (file, scale) in (adapters or {}).items()}
        if loaded:
            properties["adapters"] = genai.AdapterConfig([*loaded.values()])
        self._pipeline = genai.ContinuousBatchingPipeline(model, self._scheduler, "CPU", properties)
        self._sees = sees
        self._waiting: list[Query] = []
        self._running: dict[str, _Running] = {}
        self._numbers = itertools.count()
        self._counts: Counter[str] = Counter()
        self._adapter: str | None = None
        if loaded:
            self._switch_to(None)

    def send(self, query: Query) -> None:
        self._waiting.append(query)
        self._admit()

    def step(self) -> Iterator[Update]:
        self._admit()
        self._pipeline.step()
        for id, running in list(self._running.items()):
            running.n_steps += 1
            yield from self._tokens(running)
            status = running.handle.get_status()
            if status == genai.GenerationStatus.IGNORED:
                yield Update(id, refusal="it is out of memory (IGNORED)")
            if status != genai.GenerationStatus.RUNNING:
                del self._running[id]
                yield from (Update(id, index=index, ended=True) for index in range(running.query.n))

    def abort(self, id: str) -> None:
        self._waiting = [query for query in self._waiting if query.id != id]
        if id in self._running:
            self._running.pop(id).handle.cancel()

    def counts(self) -> Mapping[str, int]:
        return +self._counts

    def close(self) -> None:
        del self._pipeline

    def _admit(self) -> None:
        """Requests that run together must have one adapter."""
        while self._waiting and (self._waiting[0].adapter == self._adapter or not self._running):
            query = self._waiting.pop(0)
            if query.adapter != self._adapter:
                self._switch_to(query.adapter)
            self._running[query.id] = _Running(query, self._add(query))

    def _switch_to(self, adapter: str | None) -> None:
        """Only `generate` applies an adapter, and it gives no logprobs. Its choice holds for what is added later.

        It chooses before it looks at the prompt. So it gets one that is too long, which leaves the cache as it is.
        """
        while self._pipeline.has_non_finished_requests():  # those that were cancelled
            self._pipeline.step()
        config = self._config(1)
        config.adapters = genai.AdapterConfig([self._adapters[adapter]] if adapter else [])
        config.max_length = 1
        prompts: tuple[Any, ...] = (["ab"], [[]]) if self._sees else ([_tensor((1, 2))],)
        try:
            self._pipeline.generate(*prompts, [config])
        except RuntimeError as error:
            if "'max_length' must be greater" not in str(error):
                raise
        self._adapter = adapter

    def _add(self, query: Query) -> Any:
        config = self._config(query.max_tokens)
        if query.seed is not None or query.n > 1:
            config.do_sample, config.rng_seed, config.num_return_sequences = True, query.seed or 0, query.n
        if not self._sees:
            return self._pipeline.add_request(next(self._numbers), _tensor(query.prompt), config)
        text = _IMAGE.join("".join(map(chr, tokens)) for tokens in between_images(query))
        images = [_image(picture) for _, _, picture in query.images]
        return self._pipeline.add_request(next(self._numbers), text, images, config)

    def _config(self, max_tokens: int) -> Any:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True, logprobs=1, **self._drafting)
        config.set_eos_token_id(0)  # it must have one, even to ignore it
        config.apply_chat_template = False
        return config

    def _tokens(self, running: _Running) -> Iterator[Update]:
        while running.handle.can_read():
            for index, (_, output) in enumerate(sorted(running.handle.read().items())):
                chosen = zip(output.generated_ids, output.generated_log_probs, strict=False)
                # A model that sees is not sampled, so each token's logprob is the highest.
                tokens = [Token(id, logprob, (logprob,) if self._sees else ()) for id, logprob in chosen]
                if tokens and not running.has_answered:
                    # It does not say what it reuses. But without a hit, so few steps could not have read the prompt.
                    most_computed = running.n_steps * self._scheduler.max_num_batched_tokens
                    self._counts["hits"] += most_computed < len(running.query.prompt)
                    running.has_answered = True
                yield Update(running.query.id, tokens, index)


def _tensor(tokens: tuple[int, ...]) -> Any:
    return openvino.Tensor(np.array([tokens], np.int64))


def _image(picture: int) -> Any:
    pixels = np.frombuffer(pixels_of(picture, _SIDE, _SIDE), np.uint8)
    return openvino.Tensor(pixels.reshape(1, _SIDE, _SIDE, 3).copy())


def cacheless(model: str, text: tuple[int, ...]) -> Any:
    """The logprobs after one pass of the exported graph, which has no pages and no scheduler."""
    graph = _compiled(model)
    inputs = {
        "input_ids": np.array([text]),
        "attention_mask": np.ones((1, len(text)), np.int64),
        "position_ids": np.arange(len(text))[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    logits = graph.create_infer_request().infer({each: inputs[each.any_name] for each in graph.inputs})[0][0, -1]
    return logits - np.logaddexp.reduce(logits.astype(float))


@functools.cache
def _compiled(model: str) -> Any:
    return openvino.compile_model(f"{model}/openvino_model.xml", "CPU", {**_EXACT, "KV_CACHE_PRECISION": "f32"})
