"""Finding nodes that do the same to neighbouring data, so that one wider node can stand for them."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from kvengine._backends.base import Array
from kvengine._graph.node import Node
from kvengine._graph.storage import Storage


class Join(NamedTuple):
    members: list[Node]
    """Their results lie side by side along the second axis of `wide`."""
    source: Node
    """The new weight or view that `wide` reads."""
    wide: Node


class _Piece(NamedTuple):
    family: Hashable
    start: int
    stop: int
    node: Node


def joined_projections(projections: Iterable[Node], weights: Sequence[Storage]) -> Iterator[Join]:
    """Those of one input whose weights follow each other in memory. `weights` are in that order."""
    offsets = dict(zip(weights, accumulate((weight.nbytes for weight in weights), initial=0), strict=False))
    pieces = []
    for node in projections:
        if len(node.shape) == 2:
            x, matrix = node.inputs
            weight = matrix.owner.storage
            if weight in offsets and matrix.contiguous and math.prod(matrix.shape) == math.prod(weight.shape):
                start = offsets[weight]
                pieces.append(_Piece(x, start, start + math.prod(weight.shape) * weight.dtype.itemsize, node))
    for run in _runs(pieces):
        members = [piece.node for piece in run]
        x, matrix = members[0].inputs
        first, n_rows = matrix.owner.storage, sum(node.shape[1] for node in members)
        assert first is not None
        stack = Storage(first.name, (n_rows, x.shape[1]), first.dtype, first.backend, first.part)
        source = Node(stack.name, "weight", stack.shape, storage=stack)
        yield Join(members, source, members[0].reading(x, source, shape=(x.shape[0], n_rows)))


def joined_heads(nodes: Iterable[Node]) -> Iterator[Join]:
    """Nodes of one `Headwise` op on neighbouring heads, such as the queries and keys that one product made."""
    pieces = []
    for node in nodes:
        if columns := _columns(x := node.inputs[0]):
            pieces.append(_Piece((node.op, x.owner, x.shape[2], node.inputs[1:]), *columns, node))
    for run in _runs(pieces):
        members = [piece.node for piece in run]
        x, *others = members[0].inputs
        shape = (x.shape[0], sum(node.shape[1] for node in members), x.shape[2])

        def heads(rows: Array, run: list[_Piece] = run, width: int = shape[2]) -> Array:
            return rows.reshape(len(rows), -1)[:, run[0].start : run[-1].stop].reshape(len(rows), -1, width)

        source = Node(x.name, "view", shape, inputs=(x.owner,), view=heads)
        yield Join(members, source, members[0].reading(source, *others, shape=shape))


def become_views(join: Join) -> None:
    start = 0
    for node in join.members:
        node.view = itemgetter((slice(None), slice(start, start + node.shape[1])))
        node.kind, node.op, node.inputs = "view", None, (join.wide,)
        start += node.shape[1]


def _columns(node: Node) -> tuple[int, int] | None:
    """Where a view lies in each token's row of a computed node, if it is one unbroken run."""
    views = []
    while node.view is not None and node.contiguous:
        views.append(node.view)
        node = node.inputs[0]
    if node.kind != "op" or not views:
        return None
    numbers = np.arange(math.prod(node.shape[1:]), dtype=node.dtype).reshape(1, *node.shape[1:])
    for view in reversed(views):
        numbers = view(numbers)
    return int(numbers.flat[0]), int(numbers.flat[0]) + numbers.size


def _runs(pieces: Iterable[_Piece]) -> list[list[_Piece]]:
    """The groups of two or more pieces of a family in which each starts where the last stops."""
    runs: list[list[_Piece]] = []
    ending: dict[tuple[Hashable, int], list[_Piece]] = {}
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if not (run := ending.pop((piece.family, piece.start), [])):
            runs.append(run)
        run.append(piece)
        ending[piece.family, piece.stop] = run
    return [run for run in runs if len(run) > 1]
