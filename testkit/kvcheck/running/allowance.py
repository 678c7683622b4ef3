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
from kvcheck.running.trial import FIRST_TOKENS, filler
from kvengine import Model

_A_BATCH = 32
"""Tokens. They fit one micro-batch, and so have no past either."""


class Allowance:
    def __init__(self, target: Target, case: Case, capabilities: Capabilities, watch: Watcher) -> None:
        self._target, self._case, self._capabilities, self._watch = target, case, capabilities, watch
        model = case.build_model()
        self._model = model if isinstance(model, Model) else None
        self._jitter = Jitter(self._model, case.memory_options.coarsest_type) if self._model else None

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
        # A first token would not show it, if the target rounded only its scores, and only to f16.
        if plain != declared and not declared.rounds_batches and self._noise() < ROUNDING["f32"]:
            floor = tolerance(after, sequence, replace(declared, rounding="f16"), tame=True)
        return min(max(floor, OVER_FIRST_TOKENS * self._noise()), ceiling), ceiling

    def of_row(self, record: Record, error: float, floor: float, ceiling: float) -> float:
        if self._jitter is None or error <= floor / 2:
            return floor
        return self._jitter.allowed(record, error, floor, ceiling, self._noise() / 2 if floor < ceiling else 0)

    def _noise(self) -> float:
        assert self._model is not None
        texts: list[tuple[int, ...]] = [(token % self._model.n_vocab,) for token in FIRST_TOKENS]
        own, options = self._case.memory_options, ContextOptions(n_seq_max=1)
        if self._capabilities.arithmetic.rounds_batches:
            texts.append(filler(min(_A_BATCH, self._model.memory_spec.n_positions), self._model.n_vocab))
            options = replace(options, n_gpu_layers=own.n_gpu_layers, kv_offload=own.kv_offload)
        return once(self._target, self._model, (*texts, options), lambda: max(self._error(e, options) for e in texts))

    def _error(self, text: tuple[int, ...], options: ContextOptions) -> float:
        """In a context of its own. It is 0 where the target fails otherwise, as that must not loosen anything."""
        assert self._model is not None
        op = Decode((Feed((0,), text),))
        empty = History.empty(self._model, options)
        wanted = reference_logits(self._model, (), empty.after(op).seqs[0].entries)
        with (
            contextlib.suppress(Failed, Unsupported),
            aside(self._watch, self._case.aside([op], options)),
            guarded(),
            contextlib.closing(Driver(self._target.open(self._model, options), self._capabilities)) as driver,
        ):
            errors = relative_errors(np.asarray(driver.send(empty, op), np.float64), wanted)
            # A row past the ceiling is a fault or a near-tie, and says nothing of rounding.
            return float(errors[errors < tolerance(empty, empty.seqs[0], self._capabilities.arithmetic)].max(initial=0))
        return 0
