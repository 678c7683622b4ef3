"""A node of a recorded graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kvengine._backends.base import Array, Shape
from kvengine._graph.ops import Op
from kvengine._graph.storage import Storage

TOKENS, OUTPUTS = -1, -2
"""First axes whose length each micro-batch sets, so that one graph and one plan serve every length."""

FLOAT32 = np.dtype(np.float32)

Kind = Literal["weight", "memory", "input", "op", "in-place", "view", "copy"]


@dataclass(eq=False, slots=True)
class Node:
    name: str
    kind: Kind
    shape: Shape
    """For an input, the largest shape that it can have."""
    dtype: np.dtype[Any] = FLOAT32
    inputs: tuple["Node", ...] = ()
    op: Op | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    view: Callable[[Array], Array] | None = None
    storage: Storage | None = None
    contiguous: bool = True
    """Whether it can be reshaped without a copy. That allows gaps between the rows of two tokens."""

    @property
    def owner(self) -> "Node":
        """The node whose memory this one uses."""
        return self.inputs[0].owner if self.kind in ("view", "in-place") else self

    def reading(self, *inputs: "Node", shape: Shape | None = None) -> "Node":
        """A copy with other inputs."""
        rest = (self.op, self.params, self.view, self.storage, self.contiguous)
        return Node(self.name, self.kind, shape or self.shape, self.dtype, inputs, *rest)

    def largest_shape(self, n_ubatch: int) -> Shape:
        return tuple(n_ubatch if extent < 0 else extent for extent in self.shape)
