"""A KV cache with a second key in each cell, by which an indexer chooses the few cells that a token attends to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvengine._backends.base import Array
from kvengine._errors import ModelError
from kvengine._graph.builder import Tensor
from kvengine._graph.node import TOKENS
from kvengine._graph.ops import Op
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage
from kvengine._memory.formats import CacheFormat
from kvengine._memory.kv import KVCache
from kvengine._memory.part import MemorySetup
from kvengine._spec.memory import AttentionSpec


def _select(
    xp: Any,
    out: Array,  # (tokens, every cell), of which the first columns become the mask over `cells`
    q: Array,  # (tokens, heads, width)
    weights: Array,  # (tokens, heads)
    cache: Array,
    cells: Array,
    mask: Array,
    *,
    top_k: int,
    format: CacheFormat,
) -> None:
    keys = format.decode(xp, cache.take(cells, axis=0))[:, 0]
    scores = xp.matmul(weights[:, None], xp.maximum(xp.matmul(q, keys.T), 0.0))[:, 0]
    if mask.size:
        scores += mask
    least = xp.sort(scores, axis=-1)[:, -min(top_k, len(cells)), None]
    out.fill(0)
    chosen = out[:, : len(cells)]
    xp.copyto(chosen, xp.where(scores < least, -np.inf, chosen))
    if mask.size:
        chosen += mask


class SparseCache(KVCache):
    def __init__(self, name: str, layers: Sequence[AttentionSpec], setup: MemorySetup) -> None:
        super().__init__(name, layers, setup)
        self._indexers = {spec.indexer.layer: spec.indexer for spec in layers if spec.indexer}
        self._index_keys: dict[int, Storage] = {}
        for layer, indexer in self._indexers.items():
            self._index_keys[layer] = self._declare(setup, layer, "index", 1, indexer.width)
            self._turn_with_moves(self._index_keys[layer], indexer.rope, indexer.width)
        self._selections: dict[int, Tensor] = {}

    def tensors(self) -> Sequence[Storage]:
        return [*super().tensors(), *self._index_keys.values()]

    def select(self, g: Recorder, layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None:
        if layer not in self._indexers:
            raise ModelError(f"layer {layer} selects, but create_memory declared no indexer for it")
        indexer = self._indexers[layer]
        if (q.shape[2:], k.shape[1:], weights.shape[1:]) != ((indexer.width,), (1, indexer.width), q.shape[1:2]):
            raise ModelError(
                f"layer {layer} selects with queries {q.shape[1:]}, keys {k.shape[1:]} and weights "
                f"{weights.shape[1:]}, but needs one key of width {indexer.width}, and a weight for each query"
            )
        self._selections[layer] = g.apply(
            Op("select", _select, lambda *shapes: (TOKENS, self.cells.size)),
            self._rotated(g, indexer.rope, q),
            weights,
            self._store(g, self._index_keys[layer], self._rotated(g, indexer.rope, k)),
            self._seen(g),
            super()._mask(g, self._specs[layer]),
            top_k=indexer.top_k,
            format=self._format,
        )

    def _mask(self, g: Recorder, spec: AttentionSpec) -> Tensor:
        if spec.indexer is None:
            return super()._mask(g, spec)
        if spec.indexer.layer not in self._selections:
            raise ModelError(f"layer {spec.layer} attends before layer {spec.indexer.layer} has called select")
        return self._selections[spec.indexer.layer]
