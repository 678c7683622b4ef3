"""mistral.rs's engine, which runs in a thread of its own. It takes text, so each token is given a letter."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mistralrs

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP, Letters, between_images, image_part

TEMPLATE = (
    "{% set content = messages[0]['content'] %}"
    "{% if content is string %}{{ content }}{% else %}{{ content[-1]['text'] }}{% endif %}"
)
"""It adds nothing. The text itself has a mark where each image goes."""
_IMAGE, _SIDE = "<start_of_image>", 32
_MULTIMODAL = ("gemma3_text", "gemma3")
"""Only the loader of their multimodal form knows these."""


class MistralRsServer:
    def __init__(
        self,
        folder: str,
        *,
        marks: Mapping[int, str] | None = None,
        adapters: Sequence[str] = (),
        one_alias: bool = False,
        **options: Any,
    ) -> None:
        """Each adapter is a folder within the model's. With `one_alias`, each takes the place of the last."""
        self._letters, self._one_alias = Letters(marks or {}), one_alias
        self._adapters = {name: str(Path(folder, name).resolve()) for name in adapters}
        if adapters:
            loaded = [] if one_alias else [mistralrs.LoraAdapter(*each) for each in self._adapters.items()]
            which = mistralrs.Which.Lora(folder, adapters=loaded, dtype=mistralrs.ModelDType.F32)
        else:
            is_multimodal = json.loads(Path(folder, "config.json").read_bytes())["model_type"] in _MULTIMODAL
            loader = mistralrs.Which.MultimodalPlain if is_multimodal else mistralrs.Which.Plain
            which = loader(folder, dtype=mistralrs.ModelDType.F32)
        self._runner = mistralrs.Runner(which, token_source="none", **options)
        self._replies: dict[str, Iterator[list[Update]]] = {}

    def send(self, query: Query) -> None:
        request = mistralrs.ChatCompletionRequest(
            messages=self._messages(query),
            model="default",
            adapter=self._alias(query.adapter),
            max_tokens=query.max_tokens,
            n_choices=query.n,
            temperature=0 if query.seed is None else 1,
            logprobs=True,
            top_logprobs=N_TOP,
            ignore_eos=True,
            stream=query.n == 1,  # a stream ends with its first completion
        )
        try:
            reply = self._runner.send_chat_completion_request(request)
        except ValueError as error:
            self._replies[query.id] = iter([[_refusal(query.id, error)]])
        else:
            self._replies[query.id] = (self._streamed if query.n == 1 else self._whole)(query.id, reply)
        if self._one_alias and query.adapter:  # the alias must keep its meaning until the engine has begun
            news = self._replies[query.id]
            self._replies[query.id] = itertools.chain([next(news)], news)

    def step(self) -> Iterator[Update]:
        """Waits for news of each request. The engine does not wait for its readers."""
        for reply in self._replies.values():
            yield from next(reply, ())

    def abort(self, id: str) -> None:
        del self._replies[id]

    def counts(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self._replies.clear()
        del self._runner

    def _messages(self, query: Query) -> Any:
        text = _IMAGE.join(map(self._letters.spell, between_images(query)))
        if not query.images:
            return text
        images = [image_part(picture, _SIDE, _SIDE) for _, _, picture in query.images]
        return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]

    def _alias(self, adapter: str | None) -> str | None:
        if adapter is None or not self._one_alias:
            return adapter
        self._runner.load_lora_adapter("latest", self._adapters[adapter], load_inplace=True)
        return "latest"

    def _streamed(self, id: str, chunks: Iterator[Any]) -> Iterator[list[Update]]:
        try:
            for chunk in chunks:
                [choice] = chunk.choices
                tokens = [self._token(choice.logprobs)] if choice.logprobs else []
                yield [Update(id, tokens, reused=_reused(chunk.usage), ended=choice.finish_reason is not None)]
        except ValueError as error:
            yield [_refusal(id, error)]

    def _whole(self, id: str, response: Any) -> Iterator[list[Update]]:
        completions = {each.index: [*map(self._token, each.logprobs.content)] for each in response.choices}
        yield [Update(id, tokens, i, _reused(response.usage), ended=True) for i, tokens in completions.items()]

    def _token(self, chosen: Any) -> Token:
        top = tuple(each.logprob for each in chosen.top_logprobs)
        return Token(self._letters.token_of(chosen.token), chosen.logprob, top)


def _reused(usage: Any) -> int | None:
    if usage is None:
        return None
    return int(usage.prompt_tokens_details.cached_tokens) if usage.prompt_tokens_details else 0


def _refusal(id: str, error: ValueError) -> Update:
    return Update(id, refusal=str(error).splitlines()[0])  # a backtrace may follow
