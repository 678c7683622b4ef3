"""The arithmetic, written once over an array namespace `xp`. A kernel overwrites all of `out` and reads none of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from kvengine._backends.base import Array, Shape
from kvengine._backends.fused import fused
from kvengine._errors import ModelError


def like_first(first: Shape, *others: Shape) -> Shape:
    return first


@dataclass(frozen=True)
class Op:
    name: str
    kernel: Callable[..., object]
    """Called as `kernel(xp, out, *inputs, **params)`."""
    shape: Callable[..., Shape] = like_first
    """The result's shape from the inputs' shapes. While a graph is recorded, the token axis is a negative number."""
    writes: bool = False
    """Whether it changes its first input, and so must run where that input lives."""
    margin: Callable[..., Array] | None = None
    """For an op that jumps, such as expert routing: `margin(*inputs, **params)` is each token's distance to a jump."""


class Pointwise(Op):
    """Its kernel keeps the rules of `fused`, takes None for `out`, and returns the result. Its params are numbers."""


class Headwise(Op):
    """It does the same to each head of its first input, (tokens, heads, width), and has no params."""


@dataclass(frozen=True)
class Recurrence:
    """One token's update of a recurrent state. The memory runs the loop and keeps the states."""

    name: str
    step: Callable[..., tuple[Array, Array]]
    """`step(xp, state, *inputs, *weights)` returns a new state and the output, leaving `state` alone.

    The state, the inputs and both results have sequences on their first axis.
    """
    shape: Callable[..., Shape] = like_first
    """The output's shape from the shapes of the inputs."""


def broadcast(a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    shape = []
    for x, y in zip_longest(a[::-1], b[::-1], fillvalue=1):
        if x != y and 1 not in (x, y):
            raise ModelError(f"the shapes {a} and {b} do not broadcast")
        shape.append(y if x == 1 else x)
    return tuple(shape[::-1])


def _linear_shape(x: Shape, weight: Shape) -> Shape:
    if x[-1] != weight[-1]:
        raise ModelError(f"a weight of shape {weight} cannot project rows of {x[-1]}")
    return (*x[:-1], weight[0])


@fused
def _sum_of_squares(xp: Any, x: Array) -> Array:
    return xp.sum(x * x, axis=-1)


@fused
def _normalise(xp: Any, out: Array, x: Array, squares: Array, weight: Array | None, width: int, eps: float) -> None:
    xp.divide(x, xp.sqrt(squares / width + eps), out=out)
    if weight is not None:
        out *= weight


def _rms_norm(xp: Any, out: Array, x: Array, weight: Array | None = None, *, eps: float) -> None:
    width = x.shape[-1]
    if xp is not np:
        _normalise(xp, out, x, _sum_of_squares(xp, x)[..., None], weight, width, eps)
    elif x.size != width:  # on the host, a product squares and sums in one pass
        _normalise(xp, out, x, xp.matmul(x[..., None, :], x[..., None])[..., 0], weight, width, eps)
    else:  # one row, for which scalars are much quicker than arrays
        row = x.ravel()
        xp.multiply(x, (float(row.dot(row)) / width + eps) ** -0.5, out=out)
        if weight is not None:
            out *= weight


@fused
def _centred(xp: Any, x: Array, total: Array, width: int) -> Array:
    return x - total / width


def _layer_norm(xp: Any, out: Array, x: Array, weight: Array | None = None, *, eps: float) -> None:
    _rms_norm(xp, out, _centred(xp, x, x.sum(axis=-1, keepdims=True), x.shape[-1]), weight, eps=eps)


def _linear_by_head(xp: Any, out: Array, x: Array, weight: Array) -> None:
    xp.copyto(out, xp.matmul(x.transpose(1, 0, 2), weight.transpose(0, 2, 1)).transpose(1, 0, 2))


def _sigmoid(xp: Any, out: Array, x: Array) -> Array:
    out = xp.tanh(x * 0.5, out=out)  # unlike exp(-x), this cannot overflow
    out *= 0.5
    out += 0.5
    return out


def _silu(xp: Any, out: Array, x: Array) -> Array:
    half = x * 0.5
    out = xp.tanh(half, out=out)
    out *= half
    out += half
    return out


def _gelu(xp: Any, out: Array, x: Array) -> Array:
    slope = math.sqrt(2 / math.pi)
    out = xp.tanh((x * x * (0.044715 * slope) + slope) * x, out=out)
    out += 1.0
    out *= x
    out *= 0.5
    return out


def _gelu_erf(xp: Any, out: Array, x: Array) -> Array:
    """NumPy has no erf. This is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of it."""
    size = xp.absolute(x)
    t = 1 / (1 + size * (0.3275911 / math.sqrt(2)))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return xp.subtract(xp.maximum(x, 0.0), size * series * xp.exp(x * x * -0.5) * 0.5, out=out)


@fused
def exp_below(xp: Any, out: Array, scores: Array, top: Array, scale: float | None) -> None:
    """The numerators of a softmax."""
    xp.subtract(scores, top, out=out)
    if scale is not None:
        out *= scale
    xp.exp(out, out=out)


def _concat(xp: Any, out: Array, *pieces: Array) -> None:
    start = 0
    for piece in pieces:
        out[..., start : start + piece.shape[-1]] = piece
        start += piece.shape[-1]


ADD = Pointwise("add", lambda xp, out, a, b: xp.add(a, b, out=out), broadcast)
SUB = Pointwise("sub", lambda xp, out, a, b: xp.subtract(a, b, out=out), broadcast)
MUL = Pointwise("mul", lambda xp, out, a, b: xp.multiply(a, b, out=out), broadcast)
SCALE = Pointwise("scale", lambda xp, out, x, *, by: xp.multiply(x, by, out=out))
OFFSET = Pointwise("offset", lambda xp, out, x, *, by: xp.add(x, by, out=out))
EXP = Pointwise("exp", lambda xp, out, x: xp.exp(x, out=out))
TANH = Pointwise("tanh", lambda xp, out, x: xp.tanh(x, out=out))
SOFTPLUS = Pointwise("softplus", lambda xp, out, x: xp.logaddexp(x, 0.0, out=out))
SIGMOID = Pointwise("sigmoid", _sigmoid)
SILU = Pointwise("silu", _silu)
GELU = Pointwise("gelu", _gelu)
GELU_ERF = Pointwise("gelu_erf", _gelu_erf)
CLAMP = Pointwise("clamp", lambda xp, out, x, *, low, high: xp.minimum(xp.maximum(x, low), high, out=out))
SUM = Op("sum", lambda xp, out, x: x.sum(axis=-1, keepdims=True, out=out), lambda x: (*x[:-1], 1))
LAYER_NORM = Op("layer_norm", _layer_norm)
LINEAR_BY_HEAD = Op("linear_by_head", _linear_by_head, lambda x, weight: (x[0], *weight[:2]))
RMS_NORM = Op("rms_norm", _rms_norm)
LINEAR = Op("linear", lambda xp, out, x, weight: xp.matmul(x, weight.T, out=out), _linear_shape)
ROWS = Op("rows", lambda xp, out, table, rows: table.take(rows, axis=0, out=out), lambda t, rows: (*rows, *t[1:]))
CONCAT = Op("concat", _concat, lambda *shapes: (*shapes[0][:-1], sum(shape[-1] for shape in shapes)))
CONTIGUOUS = Op("contiguous", lambda xp, out, x: xp.copyto(out, x))
