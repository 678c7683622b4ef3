"""A scheduled graph as a list, in the order of execution."""

from collections.abc import Mapping

from kvcheck.report.columns import aligned
from kvengine import Plan, PlanNode


def shape_text(node: PlanNode) -> str:
    return " x ".join(map(str, node.shape))


def plan_as_list(plan: Plan) -> str:
    rows = [("split", "node", "op", "shape", "backend", "buffer", "why here")]
    for number, split in enumerate(plan.splits):
        for node in (*split.copies, *split.nodes):
            op = {"view": "(view)", "in-place": f"{node.op} (in place)"}.get(node.kind, node.op)
            buffer = node.buffer if node.span is None else f"{node.buffer}+{node.span[0]}"
            rows.append((str(number), node.name, op, shape_text(node), node.backend, buffer, node.reason))
    kinds = [node.kind for node in plan.nodes]
    counts = {
        "splits": len(plan.splits),
        "ops": kinds.count("op") + kinds.count("in-place"),
        "copies": kinds.count("copy"),
        "views (not executed)": kinds.count("view"),
    }
    return aligned(rows) + "\n\n" + ", ".join(f"{name}: {count}" for name, count in counts.items())


def memory_table(needed: Mapping[str, Mapping[str, int]]) -> str:
    backends = list(dict.fromkeys(backend for sizes in needed.values() for backend in sizes))
    rows = [[part, *(f"{sizes.get(backend, 0):>13,}" for backend in backends)] for part, sizes in needed.items()]
    return aligned([["bytes", *(backend.rjust(13) for backend in backends)], *rows])
