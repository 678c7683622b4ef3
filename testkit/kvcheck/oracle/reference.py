"""Reference logits: the architecture's graph, evaluated at once in float64 over one sequence's history.

Recomputing a sequence's surviving tokens would be wrong: after a removal or a shift, a token's keys still carry what
it saw when it was decoded. So every token is computed once, into its record.
"""

from collections.abc import Sequence

import numpy as np

from kvcheck.oracle.eager import EagerGraph
from kvcheck.oracle.history import Entry, Index, columns
from kvengine import Model
from kvengine.ext import Array, AttentionSpec, HostArray, IndexerSpec, Recurrence, Rope


def reference_logits(model: Model, past: Sequence[Entry], new: Sequence[Entry]) -> HostArray:
    """A row for each new token, which follow `past`. Fills in the new tokens' records."""
    entries, starts = [*past, *new], range(len(past), len(past) + len(new), 512)  # in pieces, to bound the scores' size
    return np.concatenate([Reference(model, entries[:i], entries[i : i + 512]).logits() for i in starts])


class Reference(EagerGraph):
    def __init__(self, model: Model, past: Sequence[Entry], new: Sequence[Entry]) -> None:
        super().__init__(model, *columns(new))
        self.past = past
        self.new = new

    def logits(self) -> HostArray:
        logits = super().logits()
        margin = self.past[-1].record.margin if self.past else np.inf
        for entry, own in zip(self.new, self.margins.tolist(), strict=True):
            entry.record.margin = margin = min(margin, own)
        return logits

    def select(self, layer: int, q: Array, k: Array, weights: Array) -> None:
        for i, entry in enumerate(self.new):
            entry.record.indexes[layer] = Index(q[i], k[i], weights[i])

    def attend(self, layer: int, q: Array, k: Array, v: Array, sinks: Array = None) -> Array:
        spec = next(spec for spec in self.model.memory_spec.attention if spec.layer == layer)
        q, k = placed(self, spec.rope, q), placed(self, spec.rope, k)
        if spec.source is None:
            for i, entry in enumerate(self.new):
                entry.record.keys[layer], entry.record.values[layer] = k[i], v[i]
        return self.attention(spec, q, sinks)

    def attention(self, spec: AttentionSpec, q: HostArray, sinks: HostArray | None) -> HostArray:
        return attention(spec, q, [*self.past, *self.new], sinks, self.margins)

    def recur(
        self, layer: int, state: str, recurrence: Recurrence, *inputs: Array, weights: Sequence[Array] = ()
    ) -> Array:
        key = (layer, state)
        shape = next(spec.shape for spec in self.model.memory_spec.states if (spec.layer, spec.name) == key)
        current = self.past[-1].record.states[key] if self.past else np.zeros((1, *shape))
        outputs = []
        for i, entry in enumerate(self.new):
            current, output = recurrence.step(np, current, *(x[i : i + 1] for x in inputs), *weights)
            entry.record.states[key] = current
            outputs.append(output)
        return np.concatenate(outputs)


def attention(
    spec: AttentionSpec,
    q: HostArray,
    entries: Sequence[Entry],
    sinks: HostArray | None,
    margins: HostArray | None = None,
) -> HostArray:
    """The queries are those of the last entries. Their `margins` are lowered where a selection nearly ties."""
    source = spec.layer if spec.source is None else spec.source
    group = q.shape[1] // spec.n_head_kv
    key_pos = np.array([entry.pos for entry in entries])
    query_pos = key_pos[-len(q) :]
    keys = rotated(spec.rope, np.array([entry.record.keys[source] for entry in entries]), key_pos).repeat(group, axis=1)
    values = np.array([entry.record.values[source] for entry in entries]).repeat(group, axis=1)

    scores = rotated(spec.rope, q, query_pos).transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * spec.scale
    distance = query_pos[:, None] - key_pos  # scores and this are (heads,) queries, keys
    if spec.softcap is not None:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    if spec.slopes is not None:
        scores -= np.array(spec.slopes)[:, None, None] * distance
    visible = np.tri(len(q), len(entries), len(entries) - len(q), dtype=bool) & (distance >= 0)
    if spec.window is not None:
        visible &= (
            distance <= query_pos[:, None] % spec.window.size if spec.window.chunked else distance < spec.window.size
        )
    if indexer := spec.indexer:
        indexes = [entry.record.indexes[indexer.layer] for entry in entries]
        index_q = rotated(indexer.rope, np.array([index.query for index in indexes[-len(q) :]]), query_pos)
        index_k = rotated(indexer.rope, np.array([index.key for index in indexes]), key_pos)
        index_weights = np.array([index.weights for index in indexes[-len(q) :]])
        visible, gaps = selected(indexer, index_q, index_weights, index_k, visible)
        np.minimum(gaps, np.inf if margins is None else margins, out=margins)

    scores = np.where(visible, scores, -np.inf)
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - top))
    attended: HostArray = (weights / total) @ values.transpose(1, 0, 2)
    return attended.transpose(1, 0, 2)


def selected(
    indexer: IndexerSpec, queries: HostArray, weights: HostArray, keys: HostArray, visible: HostArray
) -> tuple[HostArray, HostArray]:
    """The best of the keys that each query sees, and by how much the last of them beats the next, in typical scores.

    Queries and keys are rotated.
    """
    if len(keys) <= indexer.top_k:
        return visible, np.full(len(queries), np.inf)
    keys, weights = keys[:, 0], weights[:, :, None]
    scores = np.where(visible, (weights * np.maximum(queries @ keys.T, 0)).sum(axis=1), -np.inf)
    ranked = np.sort(scores, axis=-1)
    last, next_best = ranked[:, -indexer.top_k], ranked[:, -indexer.top_k - 1]
    gaps = np.maximum(last, -1e30) - next_best  # infinite where a query sees no more than it may keep
    key_size = np.sqrt(visible @ np.mean(keys**2, axis=-1) / visible.sum(axis=-1))
    typical = np.linalg.norm(weights * queries, axis=(1, 2)) * key_size
    return visible & (scores >= last[:, None]), gaps / np.maximum(typical, 1e-30)


def placed(g: EagerGraph, rope: Rope | None, x: Array) -> Array:
    """With each patch turned by its row and column. Its position turns it further, as it does any token."""
    return rotated(rope, x, g.offsets(rope)) if rope and rope.axes and x is not None else x


def rotated(rope: Rope | None, x: HostArray, positions: HostArray) -> HostArray:
    """Each pair is a complex number, turned by its position times its frequency. Each may have its own position."""
    if rope is None:
        return x
    start, n = rope.offset, len(rope.frequencies)
    if rope.interleaved:
        real, imaginary = slice(start, start + 2 * n, 2), slice(start + 1, start + 2 * n, 2)
    else:
        real, imaginary = slice(start, start + n), slice(start + n, start + 2 * n)
    turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * positions.reshape(len(x), 1, -1) * rope.frequencies)
    x = x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
