"""Comparing the logits of one decode with the oracle's."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvcheck.cases.decode import Decode
from kvcheck.cases.outcome import Kind, Tally
from kvcheck.checking.allowance import Allowance
from kvcheck.checking.guard import Failed
from kvcheck.explain.diagnosis import WrongRow
from kvcheck.oracle.choice import Oracle
from kvcheck.oracle.history import Entry, History, additions, distinct_additions
from kvcheck.oracle.tolerance import relative_errors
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


def as_rows(result: Any, op: Decode, n_vocab: int) -> HostArray:
    """A copy of what a decode returned, if it has the right shape."""
    shape = (sum(op.wants_logits(*place) for place in op.order()), n_vocab)
    try:
        rows = np.empty(0) if result is None else np.asarray(result).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        message = f"decode returned a {type(result).__name__}, and should return an array of the shape {shape}"
        raise Failed(Kind.WRONG_SHAPE, message, str(error)) from None
    if rows.shape != shape and (shape[0] or rows.size):
        raise Failed(Kind.WRONG_SHAPE, f"the logits have the shape {np.shape(result)}, and should have {shape}")
    return rows.reshape(shape)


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

    def compare(self, got: HostArray) -> tuple[Tally, WrongRow | None]:
        """With the first wrong row, if there is one."""
        rows, errors = self._rows, relative_errors(got, self._logits).tolist()
        allowed = {i: self._tolerance(r, errors[i]) for i, r in enumerate(rows) if r.entry.record.margin > r.ceiling}
        n_near_ties = len(rows) - len(allowed)
        if not allowed:
            return Tally(n_near_ties=n_near_ties), None
        worst = max(allowed, key=lambda i: errors[i] / allowed[i])
        wrong = (WrongRow(*rows[i][:2], got[i], errors[i], allowed[i]) for i in allowed if errors[i] > allowed[i])
        return Tally(0, 1, n_near_ties, errors[worst], allowed[worst]), next(wrong, None)

    def misplaced(self, wrong: WrongRow) -> str | None:
        """An explanation, if the wrong row is right for another token of the batch."""
        for row, error in zip(self._rows, relative_errors(wrong.got, self._logits), strict=True):
            if error <= row.floor:
                return f"Wrong row: these are the logits of sequence {row.seq} at position {row.entry.pos}."
        return None

    def _tolerance(self, row: _Row, error: float) -> float:
        return self._allowance.of_row(row.entry.record, error, row.floor, row.ceiling)
