"""An OpenAI-style completions endpoint that takes and returns token ids, as those of vLLM, SGLang and llama.cpp do."""

import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from kvcheck.targets.serving.client import N_TOP, Query, Token, Update
from kvcheck.targets.serving.streams import ASCII_ONLY, Streams, listed_token


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        key = os.environ.get("KVCHECK_API_KEY")
        self._streams = Streams(url, _parse, 45.0, {"Authorization": f"Bearer {key}"} if key else {})
        self._model = model
        self._salt = secrets.token_hex(16)  # where salts are honoured, the cache is as good as empty
        self.step, self.abort, self.close = self._streams.step, self._streams.abort, self._streams.close

    def send(self, query: Query) -> None:
        body = {
            "model": self._model,
            "prompt": query.prompt,
            "max_tokens": query.max_tokens,
            **({"temperature": 0} if query.seed is None else {"temperature": 1, "seed": query.seed}),
            "logprobs": N_TOP,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_prompt": query.cache,
            "cache_salt": self._salt if query.cache else secrets.token_hex(16),
            **ASCII_ONLY,
        }
        self._streams.open(query.id, "/completions", body, 1)

    def list_models(self) -> tuple[int, str]:
        return self._streams.call("/models")

    def counts(self) -> Mapping[str, int]:
        return {}


def _parse(id: str, event: Any) -> Iterator[Update]:
    for choice in event.get("choices", ()):
        logprobs = choice.get("logprobs") or {}
        if "content" in logprobs:
            yield Update(id, [listed_token(entry) for entry in logprobs["content"]])
        elif logprobs.get("token_logprobs"):
            columns = (choice.get("token_ids") or (), logprobs["token_logprobs"], logprobs["top_logprobs"])
            yield Update(id, [Token(token, own, _ranked(top)) for token, own, top in zip(*columns, strict=False)])
    if details := (event.get("usage") or {}).get("prompt_tokens_details"):
        yield Update(id, reused=details.get("cached_tokens"))


def _ranked(top: Mapping[str, float]) -> tuple[float, ...]:
    """Where two tokens have one spelling, one is lost, and the others' ranks with it."""
    return tuple(sorted(top.values(), reverse=True)[:N_TOP]) if len(top) >= N_TOP else ()
