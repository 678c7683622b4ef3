"""The operations that bring one sequence, alone in a fresh context, to a token of a case with not a bit changed.

Unlike self-replay's routes, these keep every position and the end of every decode, since both decide how a key rounds.
Only copies, snapshots, rewinds and the other sequences are left out.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import SeqAdd, SeqRm, Shift
from kvcheck.errors import Unsupported
from kvcheck.oracle.contract import Ruling
from kvcheck.oracle.history import Entry, History, Record
from kvcheck.oracle.onepass import Piece
from kvcheck.oracle.replay_plan import Planner, decode_of, plain_options

_THAT_ROUND = ("cache_type", "cache_type_v", "flash_attn", "n_ubatch", "n_gpu_layers", "kv_offload", "split_mode")
_COMPANY = Feed((1,), tuple(range(1, 18)), 0)
"""Enough tokens for the kernels of a large batch."""


class Leg(NamedTuple):
    """A decode, with the edits that come before it."""

    follows: Record | None
    edits: Sequence[Operation]
    run: Sequence[Entry]
    n_shifts: int
    """How many of the legs up to this one have a shift."""


class OwnRoutes:
    def __init__(
        self, case: Case, pieces: Iterable[Piece], objection: Callable[[History, Operation, Ruling], str | None]
    ) -> None:
        """`pieces` are the case's decodes, in order."""
        planner = Planner(case, objection, is_relative=lambda: False)
        self._legs: dict[Record, Leg] = {}
        for past, new in pieces:
            follows = past[-1].record if past else None
            if follows is None or follows in self._legs:
                with contextlib.suppress(Unsupported):
                    edits = planner.plan(past, new)[1][:-1]
                    leg = Leg(follows, edits, new, self.n_shifts(follows) + _has_a_shift(edits))
                    self._legs.update(dict.fromkeys((entry.record for entry in new), leg))

    def n_shifts(self, record: Record | None) -> int:
        return self._legs[record].n_shifts if record in self._legs else 0

    def to(self, record: Record | None) -> list[Leg]:
        """Empty if the target's rules allow none."""
        legs = []
        while record in self._legs:
            leg = self._legs[record]
            n_tokens = [entry.record for entry in leg.run].index(record) + 1
            legs.append(leg._replace(run=leg.run[:n_tokens]))
            record = leg.follows
        return legs[::-1]


def alone(case: Case, legs: Sequence[Leg]) -> Case:
    ops = [op for leg in legs for op in (*leg.edits, decode_of(leg.run))]
    return case.aside(ops, rounding_alike(case, ops))


def in_company(case: Case, legs: Sequence[Leg]) -> Case:
    """The same, with all that may change a last bit: larger batches, cells out of order, and another's shifts."""
    plain = alone(case, legs)
    options = replace(plain.memory_options, n_seq_max=2, n_ubatch=512, n_ctx=plain.memory_options.n_ctx + 256)
    return case.aside([*_with_company(plain.ops, shifts=_has_a_shift(case.ops))], options)


def rounding_alike(case: Case, ops: Sequence[Operation]) -> ContextOptions:
    """Plain options, but for those that decide how the case rounds."""
    return replace(plain_options(case, ops), **{name: getattr(case.memory_options, name) for name in _THAT_ROUND})


def _has_a_shift(ops: Sequence[Operation]) -> bool:
    return any(isinstance(op, Shift) for op in ops)


def _with_company(ops: Sequence[Operation], *, shifts: bool) -> Iterator[Operation]:
    """A shift may unpack and pack all the keys of a cache, and not only those that it moves."""
    goes_first = True
    for op in ops:
        if isinstance(op, Decode) and not op.image:
            yield Decode((_COMPANY, *op.feeds) if goes_first else (*op.feeds, _COMPANY))
            if shifts:
                yield from (SeqAdd(1, 1), Decode((Feed((1,), (1,)),)))
            yield SeqRm(1)
            goes_first = not goes_first
        else:
            yield op
