"""Evaluating an architecture's graph at once, in float64, with no memory of its own."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvcheck.cases.image import embedding
from kvengine import Model
from kvengine.ext import Array, Graph, HostArray, Op, Rope

_float64_weights: weakref.WeakKeyDictionary[Model, dict[str, HostArray]] = weakref.WeakKeyDictionary()


class EagerGraph(Graph):
    """Its tensors are NumPy arrays. A subclass supplies `attend` and `recur`."""

    def __init__(
        self,
        model: Model,
        tokens: Sequence[int],
        positions: Sequence[int],
        places: Sequence[tuple[int, int] | None] = (),
    ) -> None:
        if model not in _float64_weights:
            _float64_weights[model] = {name: array.astype(np.float64) for name, array in model.weights.items()}
        self.model = model
        self.margins = np.full(len(tokens), np.inf)
        """How near each token came to a jump, such as a change of experts."""
        self._weights = _float64_weights[model]
        self._tokens = np.array(tokens)
        self._positions = np.array(positions)
        self._places = places or [None] * len(tokens)
        """The row and column of each patch of an image."""

    def logits(self) -> HostArray:
        return np.asarray(self.model.architecture.build_graph(self, self.model.hparams))

    def apply(self, op: Op, *inputs: Array, **params: Any) -> Array:
        out = np.empty(op.shape(*[x.shape for x in inputs]))
        op.kernel(np, out, *inputs, **params)
        if op.margin is not None:
            self.margins = np.minimum(self.margins, op.margin(*inputs, **params))
        return out

    def weight(self, name: str) -> Array:
        return self._weights[name]

    def layers(self) -> Iterator[int]:
        return iter(self.model.layers)

    def tokens(self) -> Array:
        return self._tokens

    def positions(self) -> Array:
        return self._positions

    def with_patches(self, x: Array) -> Array:
        rows = zip(x, self._tokens, self._places, strict=True)
        return np.array([row if place is None else embedding(token, len(row)) for row, token, place in rows])

    def offsets(self, rope: Rope) -> HostArray:
        """(tokens, pairs): what a patch's row or column adds to its position. No later move changes that."""
        return np.array([(0, *(place or (0, 0))) for place in self._places])[:, rope.axes]

    def outputs(self, x: Array) -> Array:
        return x
