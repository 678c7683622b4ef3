"""A control's fault, between the checker and the target."""

from dataclasses import replace
from typing import Any, cast

from kvcheck.cases.case import Case
from kvcheck.cases.control import MARKED, Control
from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import SeqAdd, SeqCp, SeqRm
from kvcheck.cases.requests import Request
from kvcheck.protocols.client import Query, Server

_OTHER = 34


def as_sent(control: Control | None, op: Operation) -> Operation | None:
    """What a memory gets, while the oracle is told `op`."""
    match control, op:
        case Control(), Decode(feeds):
            return replace(op, feeds=tuple(feed._replace(tokens=_tokens(control, feed.tokens)) for feed in feeds))
        case (Control.COPY, SeqCp()) | (Control.REMOVAL, SeqRm()):
            return None
        case Control.SHIFT, SeqAdd(_, delta):
            return replace(op, delta=delta - 1)
    return op


def _tokens(control: Control | None, tokens: tuple[int, ...]) -> tuple[int, ...]:
    if control not in (Control.TOKEN, Control.FAR_TOKEN):
        return tokens
    return tuple(_OTHER if token == MARKED else token for token in tokens)


def tampered(server: Server, case: Case) -> Server:
    """Only the case's own requests are changed, and not those with which self-replay judges them."""
    own = {op.id for op in case.ops if isinstance(op, Request)}
    return cast(Server, _Tampered(server, case.control, own)) if case.control else server


class _Tampered:
    def __init__(self, server: Server, control: Control, ids: set[str]) -> None:
        self._server, self._control, self._ids = server, control, ids

    def send(self, query: Query) -> None:
        if query.id in self._ids:
            max_tokens = 1 if self._control is Control.CUT else query.max_tokens
            query = replace(query, prompt=_tokens(self._control, query.prompt), max_tokens=max_tokens)
        self._server.send(query)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)
