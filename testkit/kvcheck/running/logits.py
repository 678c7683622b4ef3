"""Comparing the logits of one decode with the oracle's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcheck.cases.decode import Decode
from kvcheck.cases.outcome import Cause, Tally
from kvcheck.checks.check import ComparedRow, Distance
from kvcheck.checks.logits import NEAR_TIE
from kvcheck.explain.diagnosis import Event, WrongRow, explain_row
from kvcheck.oracle.choice import Oracle
from kvcheck.oracle.history import Entry, History, additions, distinct_additions
from kvcheck.oracle.tolerance import relative_errors
from kvcheck.running.allowance import Allowance
from kvengine import Model
from kvengine.ext import HostArray


class _Row(NamedTuple):
    seq: int
    entry: Entry
    floor: float
    ceiling: float


class Decoded(NamedTuple):
    """An accepted decode, and what it returned."""

    before: History
    op: Decode
    after: History
    got: HostArray


def expectations(oracle: Oracle, allowance: Allowance, decodes: Sequence[Decoded]) -> Iterator["Expectation"]:
    """One for each decode. The oracle is asked about them all at once, which is much faster than one by one."""
    pieces = [piece for before, op, after, _ in decodes for piece in distinct_additions(before, op, after)]
    logits = oracle.logits(pieces)
    allowance.decoded(pieces)
    numbers = {entry.record: i for i, entry in enumerate(entry for _, new in pieces for entry in new)}
    for before, op, after, _ in decodes:
        rows: dict[int, list[_Row]] = {}
        for feed, seq, _, new in additions(before, op, after):
            if feed not in rows:
                limits = allowance.limits(after, after.seqs[seq])
                rows[feed] = [_Row(seq, entry, *limits) for entry in new]
        wanted = [rows[feed][j] for feed, j in op.order() if op.wants_logits(feed, j)]
        yield Expectation(allowance, wanted, logits[[numbers[row.entry.record] for row in wanted]])


class Expectation:
    """The rows that a decode should return."""

    def __init__(self, allowance: Allowance, rows: Sequence[_Row], logits: HostArray) -> None:
        self._allowance, self._rows, self._logits = allowance, rows, logits

    def compare(self, got: HostArray, leniency: float) -> list[ComparedRow]:
        errors = relative_errors(got, self._logits).tolist()
        pairs = zip(self._rows, errors, strict=True)
        return [ComparedRow(row.seq, row.entry, self._distance(row, error).eased(leniency)) for row, error in pairs]

    def explain(
        self, model: Model, events: Sequence[Event], compared: Sequence[ComparedRow], got: HostArray
    ) -> tuple[Cause, str]:
        """The first wrong row. It may be right for another token of the batch."""
        (seq, entry, distance), wrong = next(
            pair for pair in zip(compared, got, strict=True) if pair[0].distance.is_wrong
        )
        for row, error in zip(self._rows, relative_errors(wrong, self._logits), strict=True):
            if error <= row.floor:
                words = f"Wrong row: these are the logits of sequence {row.seq} at position {row.entry.pos}."
                return Cause.WRONG_ROW, words
        return explain_row(model, events, WrongRow(seq, entry, wrong, distance.error, distance.tolerance))

    def _distance(self, row: _Row, error: float) -> Distance:
        if row.entry.record.margin <= row.ceiling:
            return Distance(obstacle=NEAR_TIE)
        return Distance(error, self._allowance.of_row(row.entry.record, error, row.floor, row.ceiling))


def tally_of(distances: Sequence[Distance]) -> Tally:
    """Of one decode, or of one token."""
    measured = [each for each in distances if not each.obstacle]
    n_near_ties = sum(each.obstacle == NEAR_TIE for each in distances)
    if not measured:
        return Tally(n_near_ties=n_near_ties)
    worst = max(measured, key=lambda each: each.error / each.tolerance)
    return Tally(n_decodes=1, n_near_ties=n_near_ties, error=worst.error, tolerance=worst.tolerance)
