"""An OpenAI-style completions endpoint that takes and returns token ids, as those of vLLM, SGLang and llama.cpp do."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from kvcheck.api_key import api_key
from kvcheck.ext.launcher import Launched
from kvcheck.ext.streams import ASCII_ONLY, Streams, listed_token
from kvcheck.protocols.client import N_TOP, Denied, Query, Token, Update


class Endpoint:
    def __init__(self, url: str, model: str, without: Collection[str] = ()) -> None:
        """`without` names the fields of a request that this server refuses."""
        key = api_key()
        if not (key.isascii() and key.isprintable()):
            raise Denied("KVCHECK_API_KEY holds a line break, or another character that no header can carry")
        self._streams = Streams(url, _parse, {"Authorization": f"Bearer {key}"} if key else {})
        self._model, self._without = model, without
        self._salt = secrets.token_hex(16)  # where salts are honoured, the cache is as good as empty
        self.abort = self._streams.abort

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
        self._streams.open(query.id, "/completions", {k: v for k, v in body.items() if k not in self._without}, 1)

    def step(self) -> list[Update]:
        return self._streams.step()

    def close(self) -> None:
        self._streams.close()

    def list_models(self) -> tuple[int, str]:
        return self._streams.call("/models")

    def counts(self) -> Mapping[str, int]:
        return {}


class LaunchedEndpoint(Endpoint):
    """One that it starts itself, under /v1. The keywords are those of `Launched`."""

    def __init__(self, command: Sequence[str], model: str = "model", **launching: Any) -> None:
        self._process = Launched(command, **launching)
        super().__init__(f"{self._process.url}/v1", model)

    def send(self, query: Query) -> None:
        with self._process.watched():
            super().send(query)

    def step(self) -> list[Update]:
        with self._process.watched():
            return super().step()

    def close(self) -> None:
        super().close()
        self._process.close()


def _parse(id: str, event: Any) -> Iterator[Update]:
    """Any field may be absent or null."""
    for choice in event.get("choices") or ():
        yield Update(id, _tokens(choice), stopped=choice.get("finish_reason") == "stop")
    if details := (event.get("usage") or {}).get("prompt_tokens_details"):
        yield Update(id, reused=details.get("cached_tokens"))


def _tokens(choice: Mapping[str, Any]) -> list[Token]:
    logprobs, ids = choice.get("logprobs") or {}, choice.get("token_ids") or ()
    if listed := [entry for entry in logprobs.get("content") or () if entry and "id" in entry]:
        return [listed_token(entry) for entry in listed]
    own, top = (logprobs.get(column) or [None] * len(ids) for column in ("token_logprobs", "top_logprobs"))
    return [Token(token, logprob, _ranked(others or {})) for token, logprob, others in zip(ids, own, top, strict=False)]


def _ranked(top: Mapping[str, float | None]) -> tuple[float, ...]:
    """Where two tokens have one spelling, one is lost, and the others' ranks with it."""
    values = sorted((value for value in top.values() if value is not None), reverse=True)
    return tuple(values[:N_TOP]) if len(values) >= N_TOP else ()
