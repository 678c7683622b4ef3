"""Comparing the logits of one decode with the oracle's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcheck.cases.decode import Decode
from kvcheck.cases.outcome import Tally
from kvcheck.explain.diagnosis import WrongRow
from kvcheck.oracle.choice import Oracle
from kvcheck.oracle.history import Entry, History, additions, distinct_additions
from kvcheck.oracle.tolerance import Arithmetic, relative_errors, tolerance
from kvengine.ext import HostArray


@dataclass(frozen=True, slots=True)
class _Row:
    seq: int
    entry: Entry
    logits: HostArray
    tolerance: float


class Expectation:
    """The rows that a decode should return. Making it tells the oracle of the decode."""

    def __init__(self, oracle: Oracle, before: History, op: Decode, after: History, arithmetic: Arithmetic) -> None:
        rows: dict[tuple[int, int], _Row] = {}
        wanted = {new[0].record: oracle.logits(past, new) for past, new in distinct_additions(before, op, after)}
        for feed, seq, _, new in additions(before, op, after):
            allowed = tolerance(after, after.seqs[seq], arithmetic)
            for j, (entry, logits) in enumerate(zip(new, wanted[new[0].record], strict=True)):
                rows.setdefault((feed, j), _Row(seq, entry, logits, allowed))
        self._rows = [rows[place] for place in op.order() if op.wants_logits(*place)]
        self.shape = (len(self._rows), before.model.n_vocab)

    def has_shape(self, result: Any) -> bool:
        return np.shape(result) == self.shape or (not self._rows and (result is None or not np.size(result)))

    def compare(self, result: Any) -> tuple[Tally, WrongRow | None]:
        """With the first wrong row, if there is one."""
        judged = list(self._judged(np.asarray(result))) if self._rows else []
        n_near_ties = len(self._rows) - len(judged)
        if not judged:
            return Tally(n_near_ties=n_near_ties), None
        worst, error, _ = max(judged, key=lambda each: each[1] / each[0].tolerance)
        wrong = (WrongRow(row.seq, row.entry, got, e, row.tolerance) for row, e, got in judged if e > row.tolerance)
        return Tally(0, 1, n_near_ties, error, worst.tolerance), next(wrong, None)

    def misplaced(self, wrong: WrongRow) -> str | None:
        """An explanation, if the wrong row is right for another token of the batch."""
        for row in self._rows:
            if relative_errors(wrong.got, row.logits) <= row.tolerance:
                return f"Wrong row: these are the logits of sequence {row.seq} at position {row.entry.pos}."
        return None

    def _judged(self, got: HostArray) -> Iterator[tuple[_Row, float, HostArray]]:
        errors = relative_errors(got, np.array([row.logits for row in self._rows])).tolist()
        for row, error, logits in zip(self._rows, errors, got, strict=True):
            if row.entry.record.margin > row.tolerance:
                yield row, error, logits
