"""Recording an architecture's graph as nodes, without allocating or computing."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from kvengine._backends.base import Array, Shape
from kvengine._errors import ModelError, unknown
from kvengine._graph import ops
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.node import OUTPUTS, TOKENS, Node
from kvengine._graph.ops import Op, Recurrence
from kvengine._graph.storage import Storage


class MemoryNodes(Protocol):
    """Records the nodes behind `Graph.select`, `Graph.attend` and `Graph.recur`."""

    def select(self, g: "Recorder", layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None: ...

    def attend(
        self, g: "Recorder", layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None
    ) -> Tensor: ...

    def recur(
        self,
        g: "Recorder",
        layer: int,
        state: str,
        recurrence: Recurrence,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> Tensor: ...


class Recorded:
    """The `Tensor` of a recording."""

    __slots__ = ("_g", "node")

    def __init__(self, g: "Recorder", node: Node) -> None:
        self._g = g
        self.node = node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    def reshape(self, *shape: int) -> Tensor:
        if self.shape[0] < 0:
            fits = shape[0] < 0 and min(shape[1:], default=1) > 0 and math.prod(shape[1:]) == math.prod(self.shape[1:])
            shape = (self.shape[0], *shape[1:])
        else:
            fits = min(shape) > 0 and math.prod(shape) == math.prod(self.shape)
        if not fits:
            raise ModelError(f"cannot reshape {self.node.name} from {self.shape} to {shape}; only tokens may be -1")
        source = self if self.node.contiguous else self._g.apply(ops.CONTIGUOUS, self)
        return self._g.view("reshape", source, shape, lambda array: array.reshape(-1, *shape[1:]), contiguous=True)

    def __getitem__(self, index: Any) -> Tensor:
        token_axis = self.shape[0] < 0
        marker = max(self.shape) + 7  # a length that no other axis has
        probe = np.broadcast_to(np.False_, (marker, *self.shape[1:]) if token_axis else self.shape)
        result = probe[index]
        if not np.may_share_memory(result, probe) or (token_axis and result.shape[0] != marker):
            raise ModelError(f"{self.node.name}[{index}] must be a slice that keeps all the tokens")
        shape = (self.shape[0], *result.shape[1:]) if token_axis else result.shape
        source = self._g.apply(ops.CONTIGUOUS, self) if self.node.kind == "input" else self
        unbroken = token_axis and np.empty((1, *self.shape[1:]), bool)[index].flags.c_contiguous
        contiguous = unbroken and node_of(source).contiguous
        return self._g.view("slice", source, shape, lambda array: array[index], contiguous=contiguous)

    def __add__(self, other: Tensor | float) -> Tensor:
        if isinstance(other, int | float):
            return self._g.apply(ops.OFFSET, self, by=float(other))
        return self._g.apply(ops.ADD, self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self + -other if isinstance(other, int | float) else self._g.apply(ops.SUB, self, other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        if isinstance(other, int | float):
            return self._g.apply(ops.SCALE, self, by=float(other))
        return self._g.apply(ops.MUL, self, other)


def node_of(tensor: Tensor) -> Node:
    return cast(Recorded, tensor).node


class Recorder(Graph):
    """The graph as a memory sees it: the architecture's calls, plus inputs, stored tensors and in-place writes."""

    def __init__(self, weights: Mapping[str, Storage], layers: Sequence[int], memory: MemoryNodes) -> None:
        self.nodes: list[Node] = []
        self._weights = weights
        self._layers = layers
        self._memory = memory
        self._leaves: dict[str, Tensor] = {}
        self._prefix = ""
        self._names: Counter[str] = Counter()

    def input(self, name: str, largest: Shape, dtype: DTypeLike) -> Tensor:
        """An array that each micro-batch supplies under this name, no bigger than `largest`."""
        return self._leaf(Node(name, "input", largest, np.dtype(dtype), contiguous=False))

    def stored(self, storage: Storage) -> Tensor:
        """A tensor of the memory."""
        return self._leaf(Node(storage.name, "memory", storage.shape, storage.dtype, storage=storage))

    def write(self, op: Op, target: Tensor, *inputs: Tensor, **params: Any) -> Tensor:
        """Run `op` with `target` as its `out`. Read the returned tensor, so that the graph shows the order."""
        nodes = tuple(map(node_of, (target, *inputs)))
        return self._add(Node(self._name(op.name), "in-place", target.shape, nodes[0].dtype, nodes, op, params))

    def view(
        self, name: str, source: Tensor, shape: Shape, view: Callable[[Array], Array], *, contiguous: bool
    ) -> Tensor:
        node = node_of(source)
        return self._add(Node(self._name(name), "view", shape, node.dtype, (node,), view=view, contiguous=contiguous))

    def apply(self, op: Op, *inputs: Tensor, **params: Any) -> Tensor:
        nodes = tuple(map(node_of, inputs))
        shape = op.shape(*(node.shape for node in nodes))
        # A node is named after its weight, which reads better than its op: blk.0.attn_q.
        weight = next((node.name for node in nodes if node.kind == "weight" and node.name.endswith(".weight")), None)
        name = self._name(op.name if weight is None else weight.removesuffix(".weight").removeprefix(self._prefix))
        return self._add(Node(name, "op", shape, inputs=nodes, op=op, params=params))

    def weight(self, name: str) -> Tensor:
        if name not in self._weights:
            raise ModelError(unknown("weight", name, self._weights))
        return self._leaf(Node(name, "weight", self._weights[name].shape, storage=self._weights[name]))

    def layers(self) -> Iterator[int]:
        for layer in self._layers:
            self._prefix = f"blk.{layer}."
            yield layer
        self._prefix = ""

    def tokens(self) -> Tensor:
        return self.input("tokens", (TOKENS,), np.int64)

    def positions(self) -> Tensor:
        return self.input("positions", (TOKENS,), np.int64)

    def with_patches(self, x: Tensor) -> Tensor:
        return x * self.input("is_text", (TOKENS, 1), np.float32) + self.input("embeddings", x.shape, np.float32)

    def outputs(self, x: Tensor) -> Tensor:
        return self.rows(x, self.input("outputs", (OUTPUTS,), np.int64))

    def select(self, layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None:
        self._memory.select(self, layer, q, k, weights)

    def attend(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None = None) -> Tensor:
        return self._memory.attend(self, layer, q, k, v, sinks)

    def recur(
        self, layer: int, state: str, recurrence: Recurrence, *inputs: Tensor, weights: Sequence[Tensor] = ()
    ) -> Tensor:
        return self._memory.recur(self, layer, state, recurrence, inputs, weights)

    def _leaf(self, node: Node) -> Tensor:
        if node.name not in self._leaves:
            self._leaves[node.name] = Recorded(self, node)
        return self._leaves[node.name]

    def _add(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return Recorded(self, node)

    def _name(self, stem: str) -> str:
        name = self._prefix + stem
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}-{self._names[name]}"
