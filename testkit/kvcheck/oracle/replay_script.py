"""The simplest operations that bring one sequence, alone in a fresh context, to where a case has brought it.

A token depends only on what it saw when it was decoded. So copies, snapshots and rewinds need no replay, and all the
edits between two decodes come down to one removal or one move for each token.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvcheck.cases.ops import Decode, Feed, Op, SeqAdd, SeqRm
from kvcheck.oracle.history import Entry, Record


@dataclass(frozen=True)
class Script:
    earlier: tuple[Op, ...] = ()
    held: tuple[Entry, ...] = ()
    """What those operations leave in the memory."""
    run: tuple[Entry, ...] = ()
    """The tokens of the last decode, which follows them."""

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.earlier, decode_of(self.run))

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.held + self.run

    def until(self, record: Record) -> "Script":
        """As if the last decode had ended with this token."""
        end = next(i for i in reversed(range(len(self.run))) if self.run[i].record is record) + 1
        return Script(self.earlier, self.held, self.run[:end])

    def then(self, edits: Sequence[Op], past: Sequence[Entry], new: Sequence[Entry]) -> "Script":
        """`edits` turn the entries into `past`. Decodes with no edit between them become one."""
        if not edits:
            return Script(self.earlier, self.held, (*self.run, *new))
        return Script((*self.ops, *edits), tuple(past), tuple(new))


def decode_of(run: Sequence[Entry]) -> Decode:
    return Decode((Feed((0,), tuple(entry.record.token for entry in run), run[0].pos),))


def moved(entries: Sequence[Entry], delta: int) -> tuple[Entry, ...]:
    return tuple(Entry(record, pos + delta) for record, pos in entries)


def net_edits(old: Sequence[Entry], new: Sequence[Entry]) -> list[Op]:
    """Removals and shifts that turn `old` into `new`, which ends with the same token. Each key moves at most once."""
    wanted = dict(new)
    removals: list[Op] = []
    shifts: list[SeqAdd] = []
    for delta, first, last in _spans(old, wanted):
        if delta is None:
            removals.append(SeqRm(0, first, last + 1))
        elif delta:
            shifts.append(SeqAdd(0, delta, first, last + 1))
    # In this order, nothing lands in a range that has yet to move.
    return [*removals, *(op for op in shifts if op.delta < 0), *(op for op in reversed(shifts) if op.delta > 0)]


def _spans(old: Sequence[Entry], wanted: dict[Record, int]) -> Iterator[tuple[int | None, int, int]]:
    """Each stretch of tokens that moves by one distance, or by None if it goes, with its first and last position."""
    for delta, group in itertools.groupby(old, lambda e: wanted[e.record] - e.pos if e.record in wanted else None):
        positions = [entry.pos for entry in group]
        yield delta, positions[0], positions[-1]


def with_fillers(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    """With a throwaway token at each position that is missing, since a decode cannot skip any."""
    by_position = {entry.pos: entry for entry in entries}
    return tuple(by_position.get(pos) or Entry(Record(0, 0), pos) for pos in range(entries[0].pos, entries[-1].pos + 1))
