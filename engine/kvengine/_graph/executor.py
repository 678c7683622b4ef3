"""Running a planned graph on one micro-batch after another."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from kvengine._backends.base import POISON, Array, Backend, HostArray, aligned, typed
from kvengine._graph.allocator import Layout
from kvengine._graph.node import OUTPUTS, TOKENS, Node
from kvengine._graph.program import Program

_Step = tuple[Callable[..., object], Callable[[list[Array]], Sequence[Array]]]
_MOST_BINDINGS = 64


class Executor:
    """Make it once the layout's tensors are allocated."""

    def __init__(self, program: Program, layout: Layout, n_ubatch: int, *, poison: bool) -> None:
        self._backends = program.backends
        self._layout = layout
        leaves = [node for node in program.backends if not node.inputs]
        self._twins = program.twins
        self._index = {node: i for i, node in enumerate((*leaves, *program.order))}
        self._largest: list[Array] = []
        self._inputs: dict[Backend, list[tuple[int, Node]]] = {}
        self._bindings: dict[tuple[int, int], list[Array]] = {}
        self._values: list[Array] = []
        for node in self._index:
            self._largest.append(self._largest_view(node, n_ubatch))
            if node.kind == "input":
                self._inputs.setdefault(self._backends[node], []).append((self._index[node], node))

        self._steps: list[_Step] = []
        self._steps_without_outputs: list[_Step] = []
        for node in program.order:
            steps = [] if node.kind == "view" else [self._step(node)]
            if poison:
                steps += [self._poison_step(owner) for owner in layout.freed_after[node]]
            self._steps += steps
            if node.shape[0] != OUTPUTS:
                self._steps_without_outputs += steps

    def run(self, inputs: Mapping[str, HostArray]) -> None:
        n_outputs = len(inputs["outputs"])
        self._values = values = self._bind(len(inputs["tokens"]), n_outputs)
        for backend, nodes in self._inputs.items():
            if backend.on_host:
                for i, node in nodes:
                    values[i] = inputs[node.name]
            else:
                self._upload(backend, nodes, inputs)
        for kernel, arguments in self._steps if n_outputs else self._steps_without_outputs:
            kernel(*arguments(values))

    def read(self, node: Node) -> HostArray:
        """A scheduled node's value after the last run, unless a later node reused its bytes."""
        twin = self._twins[node]
        return self._backends[twin].download(self._values[self._index[twin]])

    def _bind(self, n_tokens: int, n_outputs: int) -> list[Array]:
        """Every node's array, cut to these lengths."""
        values = self._bindings.get((n_tokens, n_outputs))
        if values is None:
            lengths = {TOKENS: n_tokens, OUTPUTS: n_outputs}
            values = [
                array[: lengths[node.shape[0]]] if node.shape[0] < 0 and array is not None else array
                for node, array in zip(self._index, self._largest, strict=True)
            ]
            if len(self._bindings) == _MOST_BINDINGS:
                self._bindings.clear()
            self._bindings[n_tokens, n_outputs] = values
        return values

    def _upload(self, backend: Backend, nodes: list[tuple[int, Node]], inputs: Mapping[str, HostArray]) -> None:
        """Pack the inputs, so that they cross to the device in one transfer."""
        staging = self._layout.staging[backend].array
        packed = np.empty(sum(aligned(inputs[node.name].nbytes) for _, node in nodes), np.uint8)
        offset = 0
        for i, node in nodes:
            array = inputs[node.name]
            typed(packed, offset, array.shape, array.dtype)[...] = array
            self._values[i] = typed(staging, offset, array.shape, array.dtype)
            offset += aligned(array.nbytes)
        backend.upload(staging[:offset], packed)

    def _largest_view(self, node: Node, n_ubatch: int) -> Array:
        if node.storage is not None:
            return node.storage.array
        if node.kind == "input":
            return None
        if node.kind in ("view", "in-place"):
            source = self._largest[self._index[node.inputs[0]]]
            return source if node.view is None else node.view(source)
        buffer = self._layout.compute[self._backends[node]].array
        return typed(buffer, self._layout.spans[node][0], node.largest_shape(n_ubatch), node.dtype)

    def _step(self, node: Node) -> _Step:
        backend = self._backends[node]
        operands = node.inputs if node.kind == "in-place" else (node, *node.inputs)
        arguments: Any = itemgetter(*(self._index[operand] for operand in operands))
        if len(operands) == 1:
            arguments = itemgetter(slice(self._index[operands[0]], self._index[operands[0]] + 1))
        if node.op is None:
            return partial(_copy, backend, self._backends[node.inputs[0]]), arguments
        return partial(node.op.kernel, backend.xp, **node.params), arguments

    def _poison_step(self, owner: Node) -> _Step:
        start, end = self._layout.spans[owner]
        return self._layout.compute[self._backends[owner]].array[start:end].fill, lambda values: (POISON,)


def _copy(to: Backend, source_backend: Backend, target: Array, source: Array) -> None:
    to.upload(target, source if source_backend.on_host else source_backend.download(source))
