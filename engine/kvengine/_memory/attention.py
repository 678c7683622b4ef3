"""The ops that write to a KV cache and attend over it."""

from typing import Any

from kvengine._backends.base import Array
from kvengine._backends.fused import fused
from kvengine._graph.ops import Op, exp_below
from kvengine._memory.formats import CacheFormat
from kvengine._spec.memory import AttentionSpec


def _store(xp: Any, cache: Array, values: Array, cells: Array, *, format: CacheFormat) -> None:
    cache[cells] = format.encode(xp, values)


@fused
def _adjust(
    xp: Any, scores: Array, scale: float, softcap: float | None, slopes: Array, distances: Array, mask: Array
) -> None:
    scores *= scale
    if softcap is not None:
        xp.multiply(xp.tanh(scores / softcap), softcap, out=scores)
    if slopes is not None:
        scores -= slopes * distances
    if mask is not None:
        scores += mask


@fused
def _add_sinks(xp: Any, total: Array, sinks: Array, top: Array) -> None:
    total += xp.exp(sinks - top)


def _attend(
    xp: Any,
    out: Array,  # (tokens, heads, value width)
    q: Array,  # (tokens, heads, key width)
    k_cache: Array,
    v_cache: Array,
    cells: Array,  # only cells that some token sees, so a freed cell is never read
    mask: Array,  # (tokens, cells or more), 0 or -inf; empty if every token sees them all
    *extras: Array,
    spec: AttentionSpec,
    format: CacheFormat,
    has_sinks: bool,
) -> None:
    n_tokens, n_head, width = q.shape
    n_kv, group = spec.n_head_kv, n_head // spec.n_head_kv
    k = format.decode(xp, k_cache.take(cells, axis=0)).transpose(1, 2, 0)
    v = format.decode(xp, v_cache.take(cells, axis=0)).transpose(1, 0, 2)
    q = q.reshape(n_tokens, n_kv, group, width).transpose(1, 2, 0, 3).reshape(n_kv, -1, width)
    scores = xp.matmul(q, k).reshape(n_kv, group, n_tokens, -1)  # the cells are last
    slopes, distances = (None, None) if spec.slopes is None else (extras[0].reshape(n_kv, group, 1, 1), extras[1])
    only_scaled = spec.scale > 0 and spec.softcap is None and slopes is None and not mask.size and not has_sinks
    if not only_scaled:  # or else the top is the same score with and without the scale, which can wait
        _adjust(xp, scores, spec.scale, spec.softcap, slopes, distances, mask[:, : len(cells)] if mask.size else None)
    top = scores.max(axis=-1, keepdims=True)
    if has_sinks:
        sinks = extras[-1].reshape(n_kv, group, 1, 1)
        top = xp.maximum(top, sinks)
    exp_below(xp, scores, scores, top, spec.scale if only_scaled else None)
    total = scores.sum(axis=-1, keepdims=True)
    if has_sinks:
        _add_sinks(xp, total, sinks, top)
    mixed = xp.matmul(scores.reshape(n_kv, group * n_tokens, -1), v).reshape(n_kv, group, n_tokens, -1)
    xp.divide(mixed, total, out=out.reshape(n_tokens, n_kv, group, -1).transpose(1, 2, 0, 3))


STORE = Op("store", _store)


def attention_op(spec: AttentionSpec) -> Op:
    return Op("attention", _attend, lambda q, *others: (*q[:2], spec.value_width))
