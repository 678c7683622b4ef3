"""The operations on a context's memory."""

from kvengine._errors import InvalidArgument, whole_number
from kvengine._memory.ledger import Ledger


class Memory:
    """Ranges are of positions, half-open, and None is an open end.

    An operation takes full effect, or raises a `Refused` error and changes nothing. It never changes what another
    sequence computes.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def seq_rm(self, seq: int | None, p0: int | None = None, p1: int | None = None) -> None:
        """Drop a range from one sequence, or from all.

        Raises `HistoryLost` if the rest needs evicted keys, or a recurrent state that is no longer kept.
        """
        self._ledger.remove(self._all() if seq is None else [self._ledger.seq(seq)], *_range(p0, p1))

    def seq_cp(self, src: int, dst: int, p0: int | None = None, p1: int | None = None) -> None:
        """Make `dst` a range of `src`, replacing what it held. A unified cache shares the cells."""
        self._ledger.copy(self._ledger.seq(src), self._ledger.seq(dst), *_range(p0, p1))

    def seq_keep(self, seq: int) -> None:
        """Drop every other sequence."""
        kept = self._ledger.seq(seq)
        self._ledger.remove([other for other in self._all() if other != kept])

    def seq_add(self, seq: int, p0: int | None, p1: int | None, delta: int) -> None:
        """Add `delta` to the positions in a range. Tokens may come to share a position, but not change order."""
        delta = whole_number(delta, "shift")
        self._ledger.move(self._ledger.seq(seq), *_range(p0, p1), lambda position: position + delta)

    def seq_div(self, seq: int, p0: int | None, p1: int | None, d: int) -> None:
        """Divide the positions in a range by `d`, rounding down."""
        d = whole_number(d, "divisor")
        if d < 1:
            raise InvalidArgument(f"the divisor must be at least 1, not {d}")
        self._ledger.move(self._ledger.seq(seq), *_range(p0, p1), lambda position: position // d)

    def clear(self, *, data: bool = False) -> None:
        """Drop every sequence. With `data`, also overwrite the keys and states that they leave behind."""
        self._ledger.remove(self._all())
        self._ledger.poison(always=data)

    def seq_pos_min(self, seq: int) -> int:
        """The lowest position from which nothing has been evicted, or -1 if the sequence is empty."""
        seq = self._ledger.seq(seq)
        positions = self._ledger.timelines[seq].positions
        if not positions:
            return -1
        first = max((part.first_held(seq) for part in self._ledger.parts), default=0)
        return positions[min(first, len(positions) - 1)]

    def seq_pos_max(self, seq: int) -> int:
        """The highest position, or -1 if the sequence is empty."""
        positions = self._ledger.timelines[self._ledger.seq(seq)].positions
        return positions[-1] if positions else -1

    def can_shift(self) -> bool:
        """Whether `seq_add` and `seq_div` are supported. Every memory of this engine supports them."""
        return True

    def _all(self) -> range:
        return range(len(self._ledger.timelines))


def _range(p0: int | None, p1: int | None) -> tuple[int | None, int | None]:
    for end in (p0, p1):
        if end is not None and whole_number(end, "position") < 0:
            raise InvalidArgument(f"position {end} is below zero; None is the open end of a range")
    return p0, p1
