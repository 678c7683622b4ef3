"""The tolerance of each row, from the noise of this model on this target.

Up to a ceiling, two measurements can raise the tolerance of a plain float32 model, and a cache fault can raise
neither: the target's error on first tokens, which have no past, and the oracle's own jitter.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvcheck.cases.case import Case, ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.checks.check import Failed
from kvcheck.errors import Unsupported
from kvcheck.oracle import history
from kvcheck.oracle.history import History, Record
from kvcheck.oracle.jitter import Jitter
from kvcheck.oracle.onepass import Piece
from kvcheck.oracle.reference import reference_logits
from kvcheck.oracle.tolerance import OVER_FIRST_TOKENS, ROUNDING, relative_errors, tolerance
from kvcheck.protocols.driver import Driver
from kvcheck.protocols.memory import Capabilities, Target
from kvcheck.running.guard import Watcher, aside, guarded
from kvcheck.running.remembering import once
from kvcheck.running.trial import FIRST_TOKENS
from kvengine import Model


class Allowance:
    def __init__(self, target: Target, case: Case, capabilities: Capabilities, watch: Watcher) -> None:
        self._target, self._case, self._capabilities, self._watch = target, case, capabilities, watch
        model = case.build_model()
        self._model = model if isinstance(model, Model) else None
        self._jitter = Jitter(self._model, case.memory_options.cache_type) if self._model else None

    def decoded(self, pieces: Sequence[Piece]) -> None:
        if self._jitter:
            self._jitter.decoded(pieces)

    def limits(self, after: History, sequence: history.Sequence) -> tuple[float, float]:
        """The least and the most that a row of this sequence is allowed."""
        declared = self._capabilities.arithmetic
        ceiling = tolerance(after, sequence, declared)
        if self._jitter is None:  # nothing computes it exactly, so there is nothing to measure against
            return ceiling, ceiling
        plain = declared if declared.half_sums else replace(declared, rounding="f32")
        if (floor := tolerance(after, sequence, plain, tame=True)) == ceiling:
            return ceiling, ceiling
        if plain != declared and self._noise() < ROUNDING["f32"]:  # it may round only its scores, and only to f16
            floor = tolerance(after, sequence, replace(declared, rounding="f16"), tame=True)
        return min(max(floor, OVER_FIRST_TOKENS * self._noise()), ceiling), ceiling

    def of_row(self, record: Record, error: float, floor: float, ceiling: float) -> float:
        if self._jitter is None or error <= floor / 2:
            return floor
        return self._jitter.allowed(record, error, floor, ceiling, self._noise() / 2 if floor < ceiling else 0)

    def _noise(self) -> float:
        assert self._model is not None
        return once(self._target, self._model, FIRST_TOKENS, lambda: max(map(self._first_error, FIRST_TOKENS)))

    def _first_error(self, token: int) -> float:
        """In a context of its own. It is 0 where the target fails otherwise, as that must not loosen anything."""
        assert self._model is not None
        op, options = Decode((Feed((0,), (token % self._model.n_vocab,)),)), ContextOptions(n_seq_max=1)
        empty = History.empty(self._model, options)
        wanted = reference_logits(self._model, (), empty.after(op).seqs[0].entries)
        with (
            contextlib.suppress(Failed, Unsupported),
            aside(self._watch, self._case.aside([op], options)),
            guarded(),
            contextlib.closing(Driver(self._target.open(self._model, options), self._capabilities)) as driver,
        ):
            error = float(relative_errors(np.asarray(driver.send(empty, op), np.float64), wanted).max())
            return error if error < tolerance(empty, empty.seqs[0], self._capabilities.arithmetic) else 0
        return 0
