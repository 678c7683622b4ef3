"""How far rounding moves one row of one model: the reference again, with noise in every result.

Trained weights magnify the rounding of a rare row a hundredfold, so no sample of other rows would do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvcheck.oracle.history import Entry, Record
from kvcheck.oracle.reference import Reference
from kvcheck.oracle.tolerance import relative_errors
from kvengine import Model
from kvengine.ext import Array, HostArray, Op

_N_RUNS = 3


class Jitter:
    """Told of every decode. It computes nothing until it is asked."""

    def __init__(self, model: Model, cache_type: str) -> None:
        self._model, self._cache_type = model, cache_type
        self._waiting: list[tuple[Sequence[Entry], Sequence[Entry]]] = []
        self._twins: list[dict[Record, Record]] = [{} for _ in range(_N_RUNS)]
        self._spread: dict[Record, float] = {}
        self._random = np.random.default_rng(0)

    def decoded(self, past: Sequence[Entry], new: Sequence[Entry]) -> None:
        self._waiting.append((past, new))

    def spread(self, record: Record, size: float) -> float:
        """How far this token's logits differ among runs in which each result is off by up to `size` of itself."""
        for past, new in self._waiting:
            first, *others = (self._run(twins, past, new, size) for twins in self._twins)
            errors = np.max([relative_errors(other, first) for other in others], axis=0)
            self._spread.update(zip((entry.record for entry in new), errors.tolist(), strict=True))
        self._waiting.clear()
        return self._spread[record]

    def _run(self, twins: dict[Record, Record], past: Sequence[Entry], new: Sequence[Entry], size: float) -> HostArray:
        twins.update({record: Record(record.token, record.depth) for record, _ in new})
        noisy = _Noisy(self._model, *([Entry(twins[record], pos) for record, pos in each] for each in (past, new)))
        noisy.size, noisy.cache_type, noisy.random = size, self._cache_type, self._random
        return noisy.logits()


class _Noisy(Reference):
    size: float
    cache_type: str
    random: np.random.Generator

    def apply(self, op: Op, *inputs: Array, **params: Any) -> Array:
        out = super().apply(op, *inputs, **params)
        return out + self._noise(out) * self.size * out

    def attend(self, layer: int, q: Array, k: Array, v: Array, sinks: Array = None) -> Array:
        return super().attend(layer, q, self._stored(k), self._stored(v), sinks)

    def _stored(self, x: Array) -> Array:
        if x is None or self.cache_type == "f32":
            return x
        half_step = x * 2.0**-11 if self.cache_type == "f16" else np.abs(x).max(axis=-1, keepdims=True) / 254
        return x + self._noise(x) * half_step

    def _noise(self, like: HostArray) -> HostArray:
        return self.random.uniform(-1, 1, like.shape)
