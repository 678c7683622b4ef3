"""The number formats of a KV cache. Each turns (cells, heads, width) floats into stored rows and back."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kvengine._backends.base import Array, Shape


class CacheFormat(Protocol):
    @property
    def dtype(self) -> Any: ...
    def row_shape(self, n_head: int, width: int) -> Shape: ...
    def encode(self, xp: Any, values: Array) -> Array: ...
    def decode(self, xp: Any, rows: Array) -> Array: ...


@dataclass(frozen=True)
class _Floats:
    dtype: Any

    def row_shape(self, n_head: int, width: int) -> Shape:
        return (n_head, width)

    def encode(self, xp: Any, values: Array) -> Array:
        return values.astype(self.dtype, copy=False)

    def decode(self, xp: Any, rows: Array) -> Array:
        return rows.astype(np.float32, copy=False)


class _Q8:
    """Blocks of 32 signed bytes, each after a half-precision scale. Heads that 32 does not divide get shorter ones."""

    dtype = np.int8

    def row_shape(self, n_head: int, width: int) -> Shape:
        block = math.gcd(width, 32)
        return (n_head, width // block, 2 + block)

    def encode(self, xp: Any, values: Array) -> Array:
        n, n_head, width = values.shape
        blocks = values.reshape(n, n_head, -1, math.gcd(width, 32))
        scales = xp.absolute(blocks).max(axis=-1, keepdims=True) / 127
        codes = xp.rint(blocks / xp.maximum(scales, 1e-30)).astype(np.int8)
        return xp.concatenate((scales.astype(np.float16).view(np.int8), codes), axis=-1)

    def decode(self, xp: Any, rows: Array) -> Array:
        scales = xp.ascontiguousarray(rows[..., :2]).view(np.float16).astype(np.float32)
        return (rows[..., 2:].astype(np.float32) * scales).reshape(rows.shape[0], rows.shape[1], -1)


FORMATS: dict[str, CacheFormat] = {"f32": _Floats(np.float32), "f16": _Floats(np.float16), "q8_0": _Q8()}
