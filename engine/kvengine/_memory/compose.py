"""Composing a memory from its spec. iSWA is two KV caches; hybrid is either kind of attention plus a state."""

from collections.abc import Sequence
from typing import cast

from kvengine._errors import ModelError
from kvengine._graph.builder import Tensor
from kvengine._graph.ops import Recurrence
from kvengine._graph.recorder import Recorder
from kvengine._memory.kv import KVCache
from kvengine._memory.part import AttentionPart, MemoryPart, MemorySetup, RecurrentPart, SparsePart
from kvengine._memory.recurrent import RecurrentState
from kvengine._memory.sparse import SparseCache


def standard_parts(setup: MemorySetup) -> list[MemoryPart]:
    """One KV cache for the full layers, one for each kind of window, and the recurrent state."""
    parts: list[MemoryPart] = []
    for i, window in enumerate((None, *setup.spec.windows)):
        if layers := [spec for spec in setup.spec.attention if spec.window == window]:
            cache = SparseCache if any(spec.indexer for spec in layers) else KVCache
            parts.append(cache("kv" if i == 0 else "swa" if i == 1 else f"swa{i}", layers, setup))
    if setup.spec.states:
        parts.append(RecurrentState(setup))
    return parts


class Composition:
    """The parts of a memory, and which of them serves which layer."""

    def __init__(self, setup: MemorySetup) -> None:
        self.parts: Sequence[MemoryPart] = (setup.spec.compose or standard_parts)(setup)
        self._attention = {i: cast(AttentionPart, p) for p in self.parts for i in getattr(p, "attention_layers", ())}
        self._recurrent = {i: cast(RecurrentPart, p) for p in self.parts for i in getattr(p, "state_layers", ())}

    def select(self, g: Recorder, layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None:
        if not isinstance(part := self._attention.get(layer), SparsePart):
            raise ModelError(f"layer {layer} selects, but create_memory declared no indexer for it")
        part.select(g, layer, q, k, weights)

    def attend(
        self, g: Recorder, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        if layer not in self._attention:
            raise ModelError(f"layer {layer} attends, but create_memory declared no attention for it")
        return self._attention[layer].attend(g, layer, q, k, v, sinks)

    def recur(
        self,
        g: Recorder,
        layer: int,
        state: str,
        recurrence: Recurrence,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> Tensor:
        if layer not in self._recurrent:
            raise ModelError(f"layer {layer} recurs, but create_memory declared no state for it")
        return self._recurrent[layer].recur(g, layer, state, recurrence, inputs, weights)
