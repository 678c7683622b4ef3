"""Assigning nodes to backends, cutting the graph into splits, and inserting the copies between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvengine._backends.base import Backend
from kvengine._backends.cpu import CPU
from kvengine._errors import OptionError
from kvengine._graph.node import Node


@dataclass
class Split:
    """Consecutive nodes on one backend. The copies run first."""

    backend: Backend
    copies: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Schedule:
    """Takes over `nodes`, and points each input that lives on another backend at a local copy."""

    def __init__(self, nodes: Sequence[Node], pinned: Callable[[str], Backend | None]) -> None:
        self.splits: list[Split] = []
        self.backends: dict[Node, Backend] = {}
        self.reasons: dict[Node, str] = {}
        self._pinned = pinned
        self._local: dict[tuple[Node, Backend], Node] = {}
        for node in nodes:
            self._add(node)

    def order(self) -> list[Node]:
        return [node for split in self.splits for node in (*split.copies, *split.nodes)]

    def _add(self, node: Node) -> None:
        for source in node.inputs:
            if source.storage is not None:
                self.backends[source] = source.storage.backend
        backend, self.reasons[node] = self._place(node)
        self.backends[node] = backend
        if not self.splits or self.splits[-1].backend is not backend:
            self.splits.append(Split(backend))
        node.inputs = tuple(self._bring(source, backend) for source in node.inputs)
        self.splits[-1].nodes.append(node)

    def _place(self, node: Node) -> tuple[Backend, str]:
        if node.op is None or node.op.writes or node.kind == "in-place":
            source = node.inputs[0]
            backend = self.backends[source]
            if node.op is not None and not backend.supports(node.op.name):
                raise OptionError(
                    f"{backend.name} lacks {node.op.name}, which writes {source.name} in place: pin that to the cpu"
                )
            return backend, f"{'view of' if node.op is None else 'writes'} {source.name}"
        backend, reason = self._prefer(node)
        if not backend.supports(node.op.name):
            return CPU, f"{backend.name} lacks {node.op.name}"
        return backend, reason

    def _prefer(self, node: Node) -> tuple[Backend, str]:
        if (backend := self._pinned(node.name)) is not None:
            return backend, "pinned"
        for kind in ("memory", "weight"):
            for source in node.inputs:
                if source.owner.kind == kind:
                    return self.backends[source], f"{kind} {source.owner.name}"
        sources = [source for source in node.inputs if source.kind != "input"]
        current = self.splits[-1].backend if self.splits else CPU
        # After a detour to the CPU, go back to the device at once; otherwise staying put saves a split.
        sources.sort(key=lambda source: (self.backends[source].on_host, self.backends[source] is not current))
        return (self.backends[sources[0]], f"follows {sources[0].name}") if sources else (current, "current split")

    def _bring(self, source: Node, backend: Backend) -> Node:
        if self.backends.get(source) is backend:
            return source
        if (source, backend) not in self._local:
            if source.kind == "input":  # uploaded straight to every backend that reads it
                local = Node(source.name, "input", source.shape, source.dtype)
            else:
                local = Node(f"{source.name}@{backend.name}", "copy", source.shape, source.dtype, (source,))
                self.reasons[local] = f"from {self.backends[source].name}"
                self.splits[-1].copies.append(local)
            self.backends[local] = backend
            self._local[source, backend] = local
        return self._local[source, backend]
