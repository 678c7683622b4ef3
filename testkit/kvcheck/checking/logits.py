"""Comparing the logits of one decode with the oracle's."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, slots=True)
class _Row:
    seq: int
    entry: Entry
    logits: HostArray
    floor: float
    ceiling: float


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


class Expectation:
    """The rows that a decode should return. Making it tells the oracle of the decode."""

    def __init__(self, oracle: Oracle, allowance: Allowance, before: History, op: Decode, after: History) -> None:
        self._allowance, wanted = allowance, {}
        for past, new in distinct_additions(before, op, after):
            wanted[new[0].record] = oracle.logits(past, new)
            allowance.decoded(past, new)
        rows: dict[tuple[int, int], _Row] = {}
        for feed, seq, _, new in additions(before, op, after):
            limits = allowance.limits(after, after.seqs[seq])
            for j, (entry, logits) in enumerate(zip(new, wanted[new[0].record], strict=True)):
                rows.setdefault((feed, j), _Row(seq, entry, logits, *limits))
        self._rows = [rows[place] for place in op.order() if op.wants_logits(*place)]

    def compare(self, got: HostArray) -> tuple[Tally, WrongRow | None]:
        """With the first wrong row, if there is one."""
        errors = relative_errors(got, np.array([row.logits for row in self._rows])).tolist() if self._rows else []
        judged = [
            WrongRow(row.seq, row.entry, logits, error, self._tolerance(row, error))
            for row, error, logits in zip(self._rows, errors, got, strict=True)
            if row.entry.record.margin > row.ceiling
        ]
        n_near_ties = len(self._rows) - len(judged)
        if not judged:
            return Tally(n_near_ties=n_near_ties), None
        worst = max(judged, key=lambda row: row.error / row.tolerance)
        wrong = next((row for row in judged if row.error > row.tolerance), None)
        return Tally(0, 1, n_near_ties, worst.error, worst.tolerance), wrong

    def misplaced(self, wrong: WrongRow) -> str | None:
        """An explanation, if the wrong row is right for another token of the batch."""
        for row in self._rows:
            if relative_errors(wrong.got, row.logits) <= row.floor:
                return f"Wrong row: these are the logits of sequence {row.seq} at position {row.entry.pos}."
        return None

    def _tolerance(self, row: _Row, error: float) -> float:
        """A row that is anywhere near its floor gets a measurement of its own."""
        if row.floor < row.ceiling and row.floor / 2 < error <= row.ceiling:
            return self._allowance.of_row(row.entry.record, row.floor, row.ceiling)
        return row.floor
