"""Merging a tree of pointwise nodes into one node, which is one kernel on a device."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from kvengine._backends.base import Array
from kvengine._backends.fused import fused
from kvengine._graph.node import Node
from kvengine._graph.ops import Op


class _Formula(NamedTuple):
    """It refers to tensors and constants by their number, so that all layers and models share one kernel."""

    kernel: Callable[..., Any]
    operands: tuple["_Formula | int", ...]
    params: tuple[tuple[str, int], ...]

    def evaluate(self, xp: Any, out: Array, tensors: tuple[Array, ...], constants: tuple[Any, ...]) -> Array:
        operands = [
            tensors[x] if isinstance(x, int) else x.evaluate(xp, None, tensors, constants) for x in self.operands
        ]
        return self.kernel(xp, out, *operands, **{name: constants[i] for name, i in self.params})


def merge_chain(last: Node, absorbed: Collection[Node]) -> None:
    """Make `last` also compute those of the absorbed nodes that lead to it."""
    tensors: list[Node] = []
    constants: list[Any] = []

    def formula(node: Node) -> _Formula:
        assert node.op is not None
        operands = tuple(formula(x) if x in absorbed else _appended(tensors, x) for x in node.inputs)
        params = tuple((name, _appended(constants, value)) for name, value in node.params.items())
        return _Formula(node.op.kernel, operands, params)

    last.op = _chain_op(formula(last), len(tensors))
    last.inputs, last.params = tuple(tensors), {"constants": tuple(constants)}


def _appended(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


@functools.lru_cache(maxsize=1024)
def _chain_op(formula: _Formula, n_tensors: int) -> Op:
    @fused
    def chain(xp: Any, out: Array, *arguments: Any) -> None:
        formula.evaluate(xp, out, arguments[:n_tensors], arguments[n_tensors:])

    return Op("chain", lambda xp, out, *tensors, constants: chain(xp, out, *tensors, *constants))
