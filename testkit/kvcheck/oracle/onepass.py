"""The reference's logits, faster: the tokens of many decodes go through the graph together, one pass a layer.

It also keeps less. Of recurrent states it holds the latest and a few checkpoints, and steps on from one of those when
a rewind needs another. A property test holds it equal to `reference.py`, which is the one to read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcheck.oracle import history
from kvcheck.oracle.eager import EagerGraph
from kvcheck.oracle.history import Entry, Record
from kvcheck.oracle.reference import placed, rotated, selected
from kvengine import Model
from kvengine.ext import Array, HostArray, Recurrence, Window

Piece = tuple[Sequence[Entry], Sequence[Entry]]
"""A sequence's past, and the new tokens that follow it."""

_MOST_TOKENS, _MOST_SCORES = 128, 2**15
"""In one pass, which then stays in the processor's cache."""
_MOST_LONG_SCORES = 2**21
"""In a pass over one long sequence, so that its memory has a bound."""
_CHECKPOINT_EVERY = _LATEST_STATES = 64


class _Table:
    """A row for each token, in the order of decoding."""

    def __init__(self) -> None:
        self.rows: HostArray = np.empty(0)

    def put(self, start: int, rows: HostArray) -> None:
        if start + len(rows) > len(self.rows):
            old, self.rows = self.rows, np.empty((start * 5 // 4 + len(rows), *rows.shape[1:]))
            self.rows[:start] = old[:start] if start else 0
        self.rows[start : start + len(rows)] = rows


class OnePass:
    """What the tokens of one case have left behind."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.numbers: dict[Record, int] = {}
        self.parents: list[int | None] = []
        """By number, the token that each followed."""
        self.tables: dict[tuple[int, str, int], _Table] = defaultdict(_Table)
        """The inputs of each layer's memory: keys and values, or what a recurrence takes in."""
        self.checkpoints: dict[tuple[int, str], dict[int, HostArray]] = defaultdict(dict)
        self.latest: dict[tuple[int, str], dict[int, HostArray]] = defaultdict(dict)

    def logits(self, pieces: Iterable[Piece]) -> HostArray:
        """A row for each new token. The pieces come in the order of decoding, each once."""
        return np.concatenate([self.graph(group).logits() for group in self._groups(pieces)])

    def graph(self, pieces: Sequence[Piece]) -> "Pass":
        return Pass(self, pieces)

    def _groups(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        group: list[Piece] = []
        n_tokens, seen, attends = 0, set[Entry](), bool(self.model.memory_spec.attention)
        for past, new in pieces:
            entries = (*past, *new)
            step = min(_MOST_TOKENS, _MOST_LONG_SCORES // len(entries) + 1) if attends else _MOST_TOKENS
            for start in range(len(past), len(entries), step):
                part = entries[start : start + step]
                visible = entries[: start + len(part)] if attends else ()
                seen.update(visible)
                n_tokens += len(part)
                if group and (n_tokens > _MOST_TOKENS or n_tokens * len(seen) > _MOST_SCORES):
                    yield group
                    group, n_tokens, seen = [], len(part), set(visible)
                group.append((entries[:start], part))
        yield group


class _View(NamedTuple):
    """The keys that some query of a pass sees. A token that has had several positions is one key for each."""

    numbers: HostArray
    positions: HostArray
    distance: HostArray  # queries, keys
    mask: HostArray  # 0 or -inf


class Pass(EagerGraph):
    def __init__(self, kept: OnePass, pieces: Sequence[Piece]) -> None:
        self._new = [entry for _, new in pieces for entry in new]
        super().__init__(kept.model, *history.columns(self._new))
        self._kept, self._pieces, self._first = kept, pieces, len(kept.parents)
        self._views: dict[Window | None, _View] = {}
        self._selections: dict[int, HostArray] = {}
        """By the indexer's layer, the mask that replaces the view's."""
        self._ends = set[int]()
        """The tokens that a piece follows, or ends with."""
        for past, new in pieces:
            parent, numbers = kept.numbers[past[-1].record] if past else None, len(kept.parents)
            kept.numbers.update((entry.record, number) for number, entry in enumerate(new, numbers))
            kept.parents += [parent, *range(numbers, numbers + len(new) - 1)]
            self._ends |= {len(kept.parents) - 1, parent or 0}

    def note_margins(self) -> None:
        own = iter(self.margins.tolist())
        for past, new in self._pieces:
            margin = past[-1].record.margin if past else np.inf
            for entry in new:
                entry.record.margin = margin = min(margin, next(own))

    def logits(self) -> HostArray:
        logits = super().logits()
        self.note_margins()
        return logits

    def select(self, layer: int, q: Array, k: Array, weights: Array) -> None:
        spec = next(spec for spec in self.model.memory_spec.attention if spec.layer == layer)
        keys, view, indexer = self._kept.tables[layer, "", 2], self._view(spec.window), spec.indexer
        assert indexer is not None
        keys.put(self._first, k)
        q, k = rotated(indexer.rope, q, self._positions), rotated(indexer.rope, keys.rows[view.numbers], view.positions)
        chosen, gaps = selected(indexer, q, weights, k, view.mask == 0)
        self._selections[layer], self.margins = np.where(chosen, 0, -np.inf), np.minimum(self.margins, gaps)

    def attend(self, layer: int, q: Array, k: Array, v: Array, sinks: Array = None) -> Array:
        spec = next(spec for spec in self.model.memory_spec.attention if spec.layer == layer)
        keys, values = (self._kept.tables[layer if spec.source is None else spec.source, "", i] for i in range(2))
        q, k = placed(self, spec.rope, q), placed(self, spec.rope, k)
        if spec.source is None:
            keys.put(self._first, k)
            values.put(self._first, v)
        view, (n_tokens, n_head, width) = self._view(spec.window), q.shape
        q = rotated(spec.rope, q * spec.scale, self._positions).transpose(1, 0, 2).reshape(spec.n_head_kv, -1, width)
        k = rotated(spec.rope, keys.rows[view.numbers], view.positions)
        scores = (q @ k.transpose(1, 2, 0)).reshape(n_head, n_tokens, -1)
        if spec.softcap is not None:
            scores = spec.softcap * np.tanh(scores / spec.softcap)
        if spec.slopes is not None:
            scores -= np.array(spec.slopes)[:, None, None] * view.distance
        scores += self._selections[spec.indexer.layer] if spec.indexer else view.mask
        top = scores.max(axis=-1, keepdims=True)
        weights = np.exp(np.subtract(scores, top, out=scores), out=scores)
        total = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - top))
        mixed = weights.reshape(spec.n_head_kv, -1, len(k)) @ values.rows[view.numbers].transpose(1, 0, 2)
        return (mixed.reshape(n_head, n_tokens, -1) / total).transpose(1, 0, 2)

    def _view(self, window: Window | None) -> _View:
        if window not in self._views:
            self._views[window] = self._whole_view() if window is None else self._through(window)
        return self._views[window]

    def _whole_view(self) -> _View:
        columns: dict[Entry, int] = {}
        held = [[columns.setdefault(entry, len(columns)) for entry in (*past, *new)] for past, new in self._pieces]
        mask, row = np.full((len(self._new), len(columns)), -np.inf), 0
        for own, (_, new) in zip(held, self._pieces, strict=True):
            mask[row : row + len(new), own] = 0
            row += len(new)
        positions = np.array([entry.pos for entry in columns])
        distance = self._positions[:, None] - positions
        numbers = np.array([self._kept.numbers[entry.record] for entry in columns])
        mask[numbers > self._first + np.arange(len(self._new))[:, None]] = -np.inf  # decoded later
        return _View(numbers, positions, distance, mask)

    def _through(self, window: Window) -> _View:
        whole, reach = self._view(None), self._positions[:, None] % window.size if window.chunked else window.size - 1
        visible = (whole.mask == 0) & (whole.distance <= reach)
        used = visible.any(axis=0)
        mask = np.where(visible[:, used], 0, -np.inf)
        return _View(whole.numbers[used], whole.positions[used], whole.distance[:, used], mask)

    def recur(
        self, layer: int, state: str, recurrence: Recurrence, *inputs: Array, weights: Sequence[Array] = ()
    ) -> Array:
        kept, key = self._kept, (layer, state)
        shape = next(spec.shape for spec in self.model.memory_spec.states if (spec.layer, spec.name) == key)
        checkpoints, latest = kept.checkpoints[key], kept.latest[key]
        tables = [kept.tables[layer, state, i] for i in range(len(inputs))]
        for table, x in zip(tables, inputs, strict=True):
            table.put(self._first, x)

        def state_after(number: int | None) -> HostArray:
            way = []
            while number is not None and number not in latest and number not in checkpoints:
                way.append(number)
                number = kept.parents[number]
            current = np.zeros((1, *shape)) if number is None else (latest if number in latest else checkpoints)[number]
            for each in reversed(way):
                current = recurrence.step(np, current, *(table.rows[each, None] for table in tables), *weights)[0]
            return current

        outputs, current = [], np.empty(0)
        for number, (entry, *own) in enumerate(zip(self._new, *(x[:, None] for x in inputs), strict=True), self._first):
            if number == self._first or kept.parents[number] != number - 1:
                current = state_after(kept.parents[number])
            current, output = recurrence.step(np, current, *own, *weights)
            outputs.append(output)
            if entry.record.depth % _CHECKPOINT_EVERY == 0:
                checkpoints[number] = current
            elif number in self._ends:
                latest[number] = current
        kept.latest[key] = dict(list(latest.items())[-_LATEST_STATES:])
        return np.concatenate(outputs)
