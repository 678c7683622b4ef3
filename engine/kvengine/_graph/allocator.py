"""Planning the compute buffers: a node's bytes are reused once its last reader has run."""

import bisect
import math
from collections import defaultdict

from kvengine._backends.base import Backend, aligned
from kvengine._graph.node import Node
from kvengine._graph.program import Program
from kvengine._graph.storage import Storage


class _Arena:
    """First fit over a list of gaps, which grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, end), sorted

    def take(self, nbytes: int) -> int:
        for i, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes or end == self.size:
                self._gaps[i : i + 1] = [(start + nbytes, end)] if start + nbytes < end else []
                self.size = max(self.size, start + nbytes)
                return start
        self.size += nbytes
        return self.size - nbytes

    def release(self, start: int, end: int) -> None:
        i = bisect.bisect(self._gaps, (start, end))
        if i < len(self._gaps) and self._gaps[i][0] == end:
            end = self._gaps.pop(i)[1]
        if i and self._gaps[i - 1][1] == start:
            i -= 1
            start = self._gaps.pop(i)[0]
        self._gaps.insert(i, (start, end))


class Layout:
    """Where each computed node lives, for the largest micro-batch. Smaller ones use the start of each span."""

    def __init__(self, program: Program, n_ubatch: int, *, keep_all: bool) -> None:
        self.spans: dict[Node, tuple[int, int]] = {}
        self.freed_after: dict[Node, list[Node]] = defaultdict(list)
        order = program.order
        last_reader = {used.owner: node for node in order for used in (node, *node.inputs)}
        for owner, reader in last_reader.items():
            if owner.kind in ("op", "copy") and owner is not program.result.owner and not keep_all:
                self.freed_after[reader].append(owner)

        arenas: dict[Backend, _Arena] = defaultdict(_Arena)
        for node in order:
            if node.kind in ("op", "copy"):
                nbytes = _nbytes(node, n_ubatch)
                start = arenas[program.backends[node]].take(nbytes)
                self.spans[node] = (start, start + nbytes)
            for owner in self.freed_after[node]:
                arenas[program.backends[owner]].release(*self.spans[owner])

        staged: dict[Backend, int] = defaultdict(int)
        for node, backend in program.backends.items():
            if node.kind == "input" and not backend.on_host:
                staged[backend] += _nbytes(node, n_ubatch)
        self.compute = {b: Storage("compute", (arena.size,), "u1", b, "compute") for b, arena in arenas.items()}
        self.staging = {b: Storage("inputs", (size,), "u1", b, "compute") for b, size in staged.items()}

    def tensors(self) -> list[Storage]:
        return [*self.compute.values(), *self.staging.values()]


def _nbytes(node: Node, n_ubatch: int) -> int:
    return aligned(math.prod(node.largest_shape(n_ubatch)) * node.dtype.itemsize)
