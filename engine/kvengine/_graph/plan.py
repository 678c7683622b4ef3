"""A description of the scheduled graph, for people and tools."""

from dataclasses import dataclass

from kvengine._graph.allocator import Layout
from kvengine._graph.node import OUTPUTS, TOKENS, Kind, Node
from kvengine._graph.program import Program
from kvengine._graph.scheduler import Schedule


@dataclass(frozen=True)
class PlanNode:
    name: str
    kind: Kind
    op: str
    """The op's name; for a node that runs none, its kind."""
    shape: tuple[int | str, ...]
    """The first axis may be "tokens" or "outputs". For an input, the largest shape."""
    dtype: str
    backend: str
    buffer: str
    """The type of buffer that holds it: weights, kv, swa, state, compute or input."""
    span: tuple[int, int] | None
    """Its bytes in the compute buffer; for a view, its source's. Joined nodes share one; absorbed ones have none."""
    reason: str
    """Why it is on this backend."""
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class PlanSplit:
    backend: str
    copies: tuple[PlanNode, ...]
    """Made before the split's nodes run."""
    nodes: tuple[PlanNode, ...]


@dataclass(frozen=True)
class Plan:
    splits: tuple[PlanSplit, ...]
    leaves: tuple[PlanNode, ...]
    """The weights, memory tensors and inputs. An input is listed once for each backend that reads it."""

    @property
    def nodes(self) -> tuple[PlanNode, ...]:
        """In the order of execution."""
        return tuple(node for split in self.splits for node in (*split.copies, *split.nodes))


def describe(schedule: Schedule, program: Program, layout: Layout) -> Plan:
    def one(node: Node) -> PlanNode:
        owner = node.owner
        buffer = owner.storage.part if owner.storage else "input" if owner.kind == "input" else "compute"
        return PlanNode(
            name=node.name,
            kind=node.kind,
            op=node.op.name if node.op else node.kind,
            shape=tuple({TOKENS: "tokens", OUTPUTS: "outputs"}.get(extent, extent) for extent in node.shape),
            dtype=node.dtype.name,
            backend=schedule.backends[node].name,
            buffer=buffer,
            span=layout.spans.get(program.twins[node].owner),
            reason=schedule.reasons.get(node, ""),
            inputs=tuple(source.name for source in node.inputs),
        )

    splits = (PlanSplit(s.backend.name, tuple(map(one, s.copies)), tuple(map(one, s.nodes))) for s in schedule.splits)
    return Plan(tuple(splits), tuple(one(node) for node in schedule.backends if not node.inputs))
