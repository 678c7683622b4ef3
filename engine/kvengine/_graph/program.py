"""The nodes that really run: a copy of the scheduled graph, in which neighbours are fused.

Fusing comes after scheduling, so every node keeps its name and its place, and only nodes of one backend are fused.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from kvengine._backends.base import Backend
from kvengine._backends.fused import can_fuse
from kvengine._graph.chains import merge_chain
from kvengine._graph.joins import Join, become_views, joined_heads, joined_projections
from kvengine._graph.node import Node
from kvengine._graph.ops import LINEAR, Headwise, Pointwise
from kvengine._graph.scheduler import Schedule
from kvengine._graph.storage import Storage


class Program:
    """`weights` are in the order of their allocation. With `keep_all`, each node still computes its own result."""

    def __init__(self, schedule: Schedule, result: Node, weights: Sequence[Storage], *, keep_all: bool) -> None:
        self.twins = {node: node for node in schedule.backends if not node.inputs}
        """The copy of each scheduled node."""
        for node in schedule.order():
            self.twins[node] = node.reading(*[self.twins[source] for source in node.inputs])
        self.result = self.twins[result]
        self.order = [self.twins[node] for node in schedule.order()]
        self.backends: dict[Node, Backend] = {twin: schedule.backends[node] for node, twin in self.twins.items()}
        self.stacks: list[Storage] = []
        """Joined weights. Each is named after its first, and starts at the same address."""
        self._written = {
            node.inputs[0].owner for node in self.order if node.kind == "in-place" or (node.op and node.op.writes)
        }
        if not keep_all:
            self._join(joined_projections(self._movable(lambda node: node.op is LINEAR), weights))
            self._join(joined_heads(self._movable(lambda node: isinstance(node.op, Headwise))))
        if any(can_fuse(split.backend.xp) for split in schedule.splits):
            self._merge_chains(set() if keep_all else self._absorbable())

    def _movable(self, wanted: Callable[[Node], bool]) -> list[Node]:
        """The wanted nodes that can run earlier or later, since nothing overwrites what they read or make."""
        return [
            node
            for node in filter(wanted, self.order)
            if node.kind == "op"
            and node.shape[0] < 0
            and self._written.isdisjoint(x.owner for x in (node, *node.inputs))
        ]

    def _join(self, joins: Iterable[Join]) -> None:
        for join in list(joins):
            self.backends[join.source] = self.backends[join.wide] = self.backends[join.members[0]]
            first = min(map(self.order.index, join.members))
            if join.source.storage is None:
                self.order[first:first] = [join.source, join.wide]
            else:
                self.order.insert(first, join.wide)
                self.stacks.append(join.source.storage)
            become_views(join)

    def _absorbable(self) -> set[Node]:
        """The nodes whose only reader can compute them on the way."""
        n_readers = Counter([self.result, *(source for node in self.order for source in node.inputs)])
        read = {source for node in self.order if self._is_link(node) for source in node.inputs}
        return {node for node in self._movable(self._is_link) if node in read and n_readers[node] == 1}

    def _merge_chains(self, absorbed: set[Node]) -> None:
        self.order = [node for node in self.order if node not in absorbed]
        for node in filter(self._is_link, self.order):
            merge_chain(node, absorbed)

    def _is_link(self, node: Node) -> bool:
        return node.kind == "op" and isinstance(node.op, Pointwise) and can_fuse(self.backends[node].xp)
