"""How far rounding moves one row of one model: the oracle again, with noise in every result.

Trained weights magnify the rounding of a rare row a hundredfold, so no sample of other rows would do. So does a
recurrent state on a repeated token: each step rounds the same way, and the errors add up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvcheck.cases.cache_types import is_quantised
from kvcheck.oracle.history import Record
from kvcheck.oracle.onepass import OnePass, Pass, Piece
from kvcheck.oracle.tolerance import TRAINED, relative_errors
from kvengine import Model
from kvengine.ext import Array, HostArray, Op

_N_RUNS = 3
_OVER_SPREAD = 3
_FLOAT32 = 2.0**-20
"""The noise that moves a row about as far as a float32 engine's rounding does."""
_HALF_STEPS = {
    "f16": 2.0**-11,
    "bf16": 2.0**-8,
    "f8_e4m3": 2.0**-4,
    "q8_0": 1 / 254,
    "q5_1": 1 / 32,
    "q5_0": 1 / 32,
    "q4_1": 1 / 16,
    "iq4_nl": 1 / 16,
    "q4_0": 1 / 16,
}
"""As a share of the number; where it is quantised, of the largest in its block."""


class Jitter:
    """Told of every decode. It computes nothing until it is asked."""

    def __init__(self, model: Model, cache_type: str) -> None:
        self._waiting: list[Piece] = []
        self._runs = [_NoisyRun(model, cache_type, seed) for seed in range(_N_RUNS)]
        self._spread: dict[Record, float] = {}
        self._least_ceiling = TRAINED["f32"] if model.memory_spec.states else 0

    def decoded(self, pieces: Sequence[Piece]) -> None:
        self._waiting += pieces

    def allowed(self, record: Record, error: float, floor: float, ceiling: float, noise: float = 0) -> float:
        """The floor, unless the row's error is near it or above. Then the row gets a measurement of its own."""
        ceiling = max(ceiling, self._least_ceiling)
        if floor == ceiling or not floor / 2 < error <= ceiling:
            return floor
        return min(max(floor, _OVER_SPREAD * self._spread_of(record, max(_FLOAT32, noise))), ceiling)

    def _spread_of(self, record: Record, size: float) -> float:
        """How far this token's logits differ among runs in which each result is off by up to `size` of itself."""
        if record not in self._spread:
            first, *others = (run.noisy_logits(self._waiting, size) for run in self._runs)
            errors = np.max([relative_errors(other, first) for other in others], axis=0).tolist()
            self._spread.update(zip((entry.record for _, new in self._waiting for entry in new), errors, strict=True))
            self._waiting.clear()
        return self._spread[record]


class _NoisyRun(OnePass):
    def __init__(self, model: Model, cache_type: str, seed: int) -> None:
        super().__init__(model)
        self.cache_type = cache_type
        self.scramble = np.random.default_rng(seed).integers(2**31, 2**32, dtype=np.uint32) | np.uint32(1)

    def noisy_logits(self, pieces: Sequence[Piece], size: float) -> HostArray:
        self.size = size
        return self.logits(pieces)

    def graph(self, pieces: Sequence[Piece]) -> Pass:
        return _NoisyPass(self, pieces)


class _NoisyPass(Pass):
    _kept: _NoisyRun

    def note_margins(self) -> None:
        """The records keep those of the exact run."""

    def apply(self, op: Op, *inputs: Array, **params: Any) -> Array:
        out = super().apply(op, *inputs, **params)
        return out + self._noise(out) * self._kept.size * out

    def attend(self, layer: int, q: Array, k: Array, v: Array, sinks: Array = None) -> Array:
        return super().attend(layer, q, self._stored(k), self._stored(v), sinks)

    def _stored(self, x: Array) -> Array:
        if x is None or self._kept.cache_type == "f32":
            return x
        scale = np.abs(x).max(axis=-1, keepdims=True) if is_quantised(self._kept.cache_type) else x
        return x + self._noise(x) * scale * _HALF_STEPS[self._kept.cache_type]

    def _noise(self, x: HostArray) -> HostArray:
        """Between -1 and 1. Like rounding, it is the same whenever the number is."""
        return (x.astype(np.float32).view(np.uint32) * self._kept.scramble).view(np.int32) / 2**31
