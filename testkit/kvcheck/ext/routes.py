"""The ways in which an endpoint takes a request, and gives its tokens.

A tiny model has a token for each byte, so ASCII text says the same as the ids below 128.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kvcheck.ext.streams import ASCII_ONLY, listed_token
from kvcheck.protocols.client import N_TOP, Denied, Query, Token, Update

UNSPELLED = -1
"""In place of the id of a token whose text is not one ASCII letter."""
_AMONG_LETTERS = {"top_k": 20}
"""A tiny model ranks all other tokens lower."""


@dataclass(frozen=True)
class Counted(Update):
    """With the server's own counts of a request's tokens."""

    n_read: int | None = None
    n_generated: int | None = None


@dataclass(frozen=True)
class Route:
    path: str
    """Under /v1, unless it is Ollama's."""
    body: Callable[[Query], dict[str, Any]]
    parse: Callable[[str, Any], Iterator[Update]]
    takes_text: bool = True


def _ids_body(query: Query) -> dict[str, Any]:
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"prompt": query.prompt, "logprobs": N_TOP, **_openai_fields(query), **as_ids}


def _text_body(query: Query) -> dict[str, Any]:
    return {"prompt": _text(query), "logprobs": N_TOP, **_openai_fields(query), **_AMONG_LETTERS}


def _chat_body(query: Query) -> dict[str, Any]:
    """After this system message, a tiny model's template adds nothing."""
    messages = [{"role": "system", "content": "verbatim"}, {"role": "user", "content": _text(query)}]
    return {"messages": messages, "logprobs": True, "top_logprobs": N_TOP, **_openai_fields(query), **_AMONG_LETTERS}


def _ollama_body(query: Query) -> dict[str, Any]:
    options = {"num_predict": query.max_tokens, "repeat_penalty": 1, **_sampling(query), **_AMONG_LETTERS}
    return {"prompt": _text(query), "raw": True, "logprobs": True, "top_logprobs": N_TOP, "options": options}


def _openai_fields(query: Query) -> dict[str, Any]:
    return {
        "max_tokens": query.max_tokens,
        **({"n": query.n} if query.n > 1 else {}),
        **_sampling(query),
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "cache_prompt": query.cache,
        "cache_salt": query.salt,
        **ASCII_ONLY,
    }


def _sampling(query: Query) -> dict[str, int]:
    """Some servers refuse to give the likeliest completion several times."""
    return {"temperature": 0} if query.seed is None and query.n == 1 else {"temperature": 1, "seed": query.seed or 0}


def _text(query: Query) -> str:
    if max(query.prompt) >= 128:
        raise Denied(f"the endpoint takes only text, which can say the tokens below 128, but not {max(query.prompt)}")
    return bytes(query.prompt).decode()


def _openai_parser(tokens_of: Callable[[Mapping[str, Any]], list[Token]]) -> Callable[[str, Any], Iterator[Update]]:
    def parse(id: str, event: Any) -> Iterator[Update]:
        """Any field may be absent or null."""
        for choice in event.get("choices") or ():
            yield Update(id, tokens_of(choice), choice.get("index") or 0, stopped=choice.get("finish_reason") == "stop")
        if usage := event.get("usage"):
            reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            yield Counted(
                id, reused=reused, n_read=usage.get("prompt_tokens"), n_generated=usage.get("completion_tokens")
            )

    return parse


def _parse_ollama(id: str, event: Any) -> Iterator[Update]:
    yield Update(id, [*map(_spelled_token, event.get("logprobs") or ())], stopped=event.get("done_reason") == "stop")
    if event.get("done"):
        yield Counted(id, n_read=event.get("prompt_eval_count"), n_generated=event.get("eval_count"))


def _tokens_by_id(choice: Mapping[str, Any]) -> list[Token]:
    logprobs = choice.get("logprobs") or {}
    if listed := [entry for entry in logprobs.get("content") or () if entry and "id" in entry]:
        return [listed_token(entry) for entry in listed]
    return _from_columns(choice.get("token_ids") or [], logprobs)


def _tokens_by_text(choice: Mapping[str, Any]) -> list[Token]:
    logprobs = choice.get("logprobs") or {}
    if listed := logprobs.get("content"):
        return [_spelled_token(entry) for entry in listed]
    return _from_columns([*map(_id_of, logprobs.get("tokens") or ())], logprobs)


def _spelled_token(entry: Mapping[str, Any]) -> Token:
    return listed_token({**entry, "id": _id_of(entry.get("token") or "")})


def _id_of(text: str) -> int:
    return ord(text) if len(text) == 1 and text.isascii() else UNSPELLED


def _from_columns(ids: list[int], logprobs: Mapping[str, Any]) -> list[Token]:
    own, top = (logprobs.get(column) or [None] * len(ids) for column in ("token_logprobs", "top_logprobs"))
    return [Token(token, logprob, _ranked(others or {})) for token, logprob, others in zip(ids, own, top, strict=False)]


def _ranked(top: Mapping[str, float | None]) -> tuple[float, ...]:
    """Where two tokens have one spelling, one is lost, and the others' ranks with it."""
    values = sorted((value for value in top.values() if value is not None), reverse=True)
    return tuple(values[:N_TOP]) if len(values) >= N_TOP else ()


ROUTES = {
    "ids": Route("/completions", _ids_body, _openai_parser(_tokens_by_id), takes_text=False),
    "text": Route("/completions", _text_body, _openai_parser(_tokens_by_text)),
    "ollama": Route("/api/generate", _ollama_body, _parse_ollama),
    "chat": Route("/chat/completions", _chat_body, _openai_parser(_tokens_by_text)),
}
"""The best first. A chat comes last, since a template stands between it and the model."""
