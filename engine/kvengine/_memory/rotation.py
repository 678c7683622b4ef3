"""Rotary positions, in the form `x * cos + x[partner] * sin`, which serves every pairing and slice."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvengine._backends.base import Array, HostArray
from kvengine._backends.fused import fused
from kvengine._graph.ops import Headwise
from kvengine._spec.memory import Rope

_PHASES = np.array([0.0, -math.pi / 2]).reshape(2, 1, 1, 1)  # one cosine call gives both tables


class Rotation:
    def __init__(self, rope: Rope, width: int) -> None:
        n = len(rope.frequencies)
        first = rope.offset + (2 * np.arange(n) if rope.interleaved else np.arange(n))
        second = first + (1 if rope.interleaved else n)
        self.partner = np.arange(width)
        self.partner[first], self.partner[second] = second, first
        self._rates = np.zeros(width)
        self._rates[first], self._rates[second] = np.negative(rope.frequencies), rope.frequencies
        self._axes = np.zeros(width, np.int64)
        self._axes[first] = self._axes[second] = rope.axes or 0

    def table(self, positions: Sequence[int] | HostArray, places: Sequence[tuple[int, int]] = ()) -> HostArray:
        """Cosines and sines, as (2, tokens, 1, width). The angles need float64: positions can be large."""
        column = float(positions[0]) if len(positions) == 1 else np.array(positions, np.float64).reshape(-1, 1, 1)
        if places:
            column = column + np.array([(0, *place) for place in places])[:, None, self._axes]
        table: HostArray = np.cos(column * self._rates + _PHASES).astype(np.float32)
        return table


rotation_for = functools.lru_cache(maxsize=256)(Rotation)


@fused
def _turn(xp: Any, out: Array, x: Array, partners: Array, cos: Array, sin: Array) -> None:
    xp.add(x * cos, partners * sin, out=out)


def rotate(xp: Any, out: Array, x: Array, table: Array, partner: Array) -> None:
    _turn(xp, out, x, x.take(partner, axis=-1), table[0], table[1])


ROPE = Headwise("rope", rotate)
