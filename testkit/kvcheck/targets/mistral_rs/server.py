"""mistral.rs's engine, which runs in a thread of its own. It takes text, so each token is given a letter."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import mistralrs

from kvcheck import Query, Token, Update
from kvcheck.ext import N_TOP

_FIRST_LETTER = 0x20000
_MULTIMODAL = ("gemma3_text",)
"""Only the loader of their multimodal form knows these."""


def write_tokenizer(folder: Path, n_vocab: int) -> None:
    """In place of the model's own: one in which any tokens can be spelled, under a template that adds nothing."""
    letters = [chr(_FIRST_LETTER + id) for id in range(n_vocab)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    tokenizer = {
        "added_tokens": [{"id": id, "content": letter, **flags} for id, letter in enumerate(letters)],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]},
        "model": {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(letters)}, "merges": []},
    }
    template = {"chat_template": "{{ messages[0]['content'] }}"}
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)  # it may be a link to a real model's
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(template), encoding="utf-8")


class MistralRsServer:
    def __init__(self, folder: str, **options: Any) -> None:
        is_multimodal = json.loads(Path(folder, "config.json").read_bytes())["model_type"] in _MULTIMODAL
        loader = mistralrs.Which.MultimodalPlain if is_multimodal else mistralrs.Which.Plain
        which = loader(folder, dtype=mistralrs.ModelDType.F32)
        self._runner = mistralrs.Runner(which, token_source="none", **options)
        self._replies: dict[str, Iterator[list[Update]]] = {}

    def send(self, query: Query) -> None:
        request = mistralrs.ChatCompletionRequest(
            messages="".join(chr(_FIRST_LETTER + id) for id in query.prompt),
            model="default",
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
            self._replies[query.id] = _streamed(query.id, reply) if query.n == 1 else _whole(query.id, reply)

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


def _streamed(id: str, chunks: Iterator[Any]) -> Iterator[list[Update]]:
    try:
        for chunk in chunks:
            [choice] = chunk.choices
            tokens = [_token(choice.logprobs)] if choice.logprobs else []
            yield [Update(id, tokens, reused=_reused(chunk.usage), ended=choice.finish_reason is not None)]
    except ValueError as error:
        yield [_refusal(id, error)]


def _whole(id: str, response: Any) -> Iterator[list[Update]]:
    completions = {each.index: [*map(_token, each.logprobs.content)] for each in response.choices}
    yield [Update(id, tokens, index, _reused(response.usage), ended=True) for index, tokens in completions.items()]


def _token(chosen: Any) -> Token:
    return Token(ord(chosen.token) - _FIRST_LETTER, chosen.logprob, tuple(each.logprob for each in chosen.top_logprobs))


def _reused(usage: Any) -> int | None:
    if usage is None:
        return None
    return int(usage.prompt_tokens_details.cached_tokens) if usage.prompt_tokens_details else 0


def _refusal(id: str, error: ValueError) -> Update:
    return Update(id, refusal=str(error).splitlines()[0])  # a backtrace may follow
