"""Sending a chat as a client of SGLang's sessions would: a request that continues a turn has only its new tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcheck import Query
from kvcheck.ext import common_length

MOST_SESSIONS = 2
"""An open streaming session keeps its tokens in the pool."""


@dataclass(frozen=True)
class Turn:
    tokens: Sequence[int]
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Of the request."""
    first: Sequence[Any] = ()
    """The inputs that close and open sessions before it."""


@dataclass
class _Sent:
    rid: str
    session: str
    query: Query
    text: list[int]
    is_whole: bool = False


class Sessions:
    def __init__(self, kind: str) -> None:
        """A `tree` session may go on from any point of any turn, and a `streaming` one only from its end.

        With `radix`, requests are sent whole, and the session's id only protects their cache.
        """
        self._kind = kind
        self._sent: dict[str, _Sent] = {}
        self._open: list[str] = []

    def turn(self, rid: str, query: Query) -> Turn:
        from sglang.srt.managers.io_struct import CloseSessionReqInput, OpenSessionReqInput, SessionParams

        if self._kind == "none":
            return Turn(query.prompt)
        n_kept, earlier = max(self._continuable(query), key=lambda each: each[0], default=(0, None))
        session, first = earlier.session if earlier else f"session-{rid}", []
        if not earlier:
            if len(self._open) == MOST_SESSIONS:
                first.append(CloseSessionReqInput(session_id=self._open.pop(0)))
            self._open.append(session)
            if self._kind != "radix":
                streaming = self._kind == "streaming"
                first.append(OpenSessionReqInput(capacity_of_str_len=0, session_id=session, streaming=streaming))
        self._sent[rid] = _Sent(rid, session, query, list(query.prompt))
        if self._kind == "radix":
            return Turn(query.prompt, {"session_id": session}, first)
        offset = n_kept if earlier and n_kept < len(earlier.text) else None
        parameters = SessionParams(id=session, rid=earlier and earlier.rid, offset=offset)
        return Turn(query.prompt[n_kept:], {"session_params": parameters}, first)

    def extend(self, rid: str, tokens: Sequence[int]) -> None:
        if rid in self._sent:
            self._sent[rid].text += tokens

    def complete(self, rid: str) -> None:
        if rid in self._sent:
            self._sent[rid].is_whole = True

    def _continuable(self, query: Query) -> list[tuple[int, _Sent]]:
        """The turns that it may go on from, each with the number of its tokens that are kept."""
        turns = [each for each in self._sent.values() if each.session in self._open]
        if self._kind == "streaming":
            turns = [*{each.session: each for each in turns}.values()]
        found = []
        for each in turns:
            n_kept = common_length(each.text, query.prompt[:-1])
            is_alike = (each.query.salt, each.query.adapter) == (query.salt, query.adapter)
            if each.is_whole and is_alike and n_kept >= (len(each.text) if self._kind == "streaming" else 1):
                found.append((n_kept, each))
        return found
