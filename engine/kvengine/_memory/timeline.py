"""The positions of one sequence's tokens."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Timeline(NamedTuple):
    positions: tuple[int, ...] = ()
    """In decode order, never decreasing. Evicted tokens stay listed: an edit could bring them back into view."""
    marks: tuple[int, ...] = ()
    """For each token, a hash of all that it was computed from."""
    digest: int = 0
    """A hash of both. Sequences with equal digests have the same history, and may share their next token."""

    @classmethod
    def of(cls, positions: Iterable[int], marks: Iterable[int]) -> "Timeline":
        positions, marks, digest = tuple(positions), tuple(marks), 0
        for position, mark in zip(positions, marks, strict=True):
            digest = hash((digest, position, mark))
        return cls(positions, marks, digest)

    def span(self, p0: int | None, p1: int | None) -> slice:
        """The indices of the tokens at positions from `p0` up to `p1`."""
        start = 0 if p0 is None else bisect_left(self.positions, p0)
        stop = len(self.positions) if p1 is None else bisect_left(self.positions, p1)
        return slice(start, max(start, stop))

    def only(self, span: slice) -> "Timeline":
        return Timeline.of(self.positions[span], self.marks[span])

    def without(self, span: slice) -> "Timeline":
        return Timeline.of(*(column[: span.start] + column[span.stop :] for column in (self.positions, self.marks)))

    def extended(self, positions: Sequence[int], tokens: Iterable[int]) -> "Timeline":
        marks, digest = [], self.digest
        for position, token in zip(positions, tokens, strict=True):
            marks.append(hash((token, position, digest)))
            digest = hash((digest, position, marks[-1]))
        return Timeline((*self.positions, *positions), (*self.marks, *marks), digest)
