"""The reference, with one thing wrong on purpose: to explain wrong logits, and to measure what a model can show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvcheck.oracle.history import Entry, Record
from kvcheck.oracle.reference import Reference, attention, rotated
from kvengine import Model
from kvengine.ext import Array, AttentionSpec, HostArray, Recurrence, Rope


class Key(NamedTuple):
    """A token that attention sees."""

    record: Record
    pos: int
    turn: int = 0
    """How many positions too far its key is rotated."""
    borrowed: tuple[int, Rope | None] = (0, None)
    """A further turn, at the rates of another layer."""
    index_turn: int = 0
    """A further turn of its index key alone."""
    as_text: bool = False
    """Whether a patch's key lacks the turn for its row and column."""
    rescaled: bool = False
    """Whether its rotated part has its share of the rotation's gain twice."""


@dataclass(frozen=True, kw_only=True)
class Distortion:
    keys: Sequence[Key] | None = None
    """What attention sees in place of the past."""
    spec: Callable[[AttentionSpec], AttentionSpec] = lambda spec: spec
    in_layers: Callable[[AttentionSpec], bool] = lambda spec: True
    states: Sequence[str] = ()
    """The recurrent states that are wrong, by name."""
    state_of: Record | None = None
    """Whose they are instead. None for zeros."""
    place: tuple[int, int] | None = None
    """The row and column that the new token, a patch, is taken to have."""


def keys_of(entries: Sequence[Entry]) -> list[Key]:
    return [Key(record, pos) for record, pos in entries]


def distorted_logits(model: Model, past: Sequence[Entry], new: Entry, distortion: Distortion) -> HostArray:
    """One token's row. No record is changed."""
    row: HostArray = _Distorted(model, past, new, distortion).logits()[0]
    return row


class _Distorted(Reference):
    def __init__(self, model: Model, past: Sequence[Entry], new: Entry, distortion: Distortion) -> None:
        record = Record(new.record.token, new.record.depth, place=distortion.place or new.record.place)
        super().__init__(model, past, [Entry(record, new.pos)])
        self._distortion = distortion

    def attention(self, spec: AttentionSpec, q: HostArray, sinks: HostArray | None) -> HostArray:
        distortion = self._distortion
        if not distortion.in_layers(spec):
            return super().attention(spec, q, sinks)
        past = self.past if distortion.keys is None else [_entry(spec, key) for key in distortion.keys]
        return attention(distortion.spec(spec), q, [*past, *self.new], sinks)

    def recur(
        self, layer: int, state: str, recurrence: Recurrence, *inputs: Array, weights: Sequence[Array] = ()
    ) -> Array:
        past, record = self.past, self._distortion.state_of
        if state in self._distortion.states:
            self.past = [] if record is None else [Entry(record, 0)]
        try:
            return super().recur(layer, state, recurrence, *inputs, weights=weights)
        finally:
            self.past = past


def _entry(spec: AttentionSpec, key: Key) -> Entry:
    if key == Key(key.record, key.pos):
        return Entry(key.record, key.pos)
    indexes = {}
    if indexer := spec.indexer:
        index, turn = key.record.indexes[indexer.layer], np.array([key.turn + key.index_turn])
        indexes[indexer.layer] = index._replace(key=rotated(indexer.rope, index.key[None], turn)[0])
    layer = spec.layer if spec.source is None else spec.source
    turned = rotated(spec.rope, key.record.keys[layer][None], np.array([key.turn]))
    turned = rotated(key.borrowed[1], turned, np.array([key.borrowed[0]]))
    if key.as_text and key.record.place and spec.rope and spec.rope.axes:
        turned = rotated(spec.rope, turned, -np.array([0, *key.record.place])[None, spec.rope.axes])
    if key.rescaled and spec.rope:
        turned[..., spec.rope.offset :][..., : 2 * len(spec.rope.frequencies)] *= spec.rope.gain**0.5
    return Entry(replace(key.record, keys={layer: turned[0]}, indexes=indexes), key.pos)
