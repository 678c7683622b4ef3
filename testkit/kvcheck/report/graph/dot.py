"""A scheduled graph in Graphviz's DOT language."""

from kvcheck.report.graph.node_list import shape_text
from kvengine import Plan, PlanNode

_STYLES = {
    "op": ("box", "filled,rounded", "op"),
    "in-place": ("box", "filled,rounded,bold", "op that writes in place"),
    "view": ("box", "filled,rounded,dashed", "view: not executed"),
    "copy": ("octagon", "filled,bold", "copy between backends"),
    "weight": ("box", "filled", "weight"),
    "memory": ("cylinder", "filled", "memory"),
    "input": ("note", "filled", "input"),
}
_BUFFERS = ("compute", "weights", "kv", "swa", "state", "input")
_TRANSFER = '[color="#c00000", penwidth=2.5]'


def plan_as_dot(plan: Plan, title: str, *, full_colour: bool = False) -> str:
    """A cluster for each split, in its backend's colour. A node has the colour of its type of buffer."""
    everything = (*plan.nodes, *plan.leaves)
    backends = list(dict.fromkeys(node.backend for node in everything))
    buffers = list(dict.fromkeys((*_BUFFERS, *(node.buffer for node in everything))))
    backend_colours = {name: colour(i, 0.58, 0.4 if full_colour else 0.07) for i, name in enumerate(backends)}
    buffer_colours = {name: colour(i, 0.13, 0.8 if full_colour else 0.25) for i, name in enumerate(buffers)}

    def draw(key: str, kind: str, fill: str, *label: str) -> str:
        shape, style, _ = _STYLES[kind]
        return f'{key} [label={_quoted(*label)}, shape={shape}, style="{style}", fillcolor="{fill}"];'

    def draw_node(node: PlanNode, *remark: str) -> str:
        what = {"view": "view, not executed", "copy": f"copy {node.reason}"}.get(node.kind, node.op)
        return draw(
            keys[node], node.kind, buffer_colours[node.buffer], node.name, f"{what}: {shape_text(node)}", *remark
        )

    keys = {node: f"n{i}" for i, node in enumerate(everything)}
    lines = [f"digraph {_quoted(title)} {{", 'graph [fontname="Helvetica", ranksep=0.3, nodesep=0.2, newrank=true];']
    lines.append('node [fontname="Helvetica", fontsize=10];')
    edges, unplaced = [], dict.fromkeys(plan.leaves)
    for number, split in enumerate(plan.splits):
        lines.append(f"subgraph cluster_{number} {{")
        lines.append(f"label={_quoted(f'split {number}: {split.backend}')}; labeljust=l; style=filled;")
        lines.append(f'fillcolor="{backend_colours[split.backend]}";')
        for node in (*split.copies, *split.nodes):
            lines.append(draw_node(node))
            for source in _sources(node, everything):
                edges.append(f"{keys[source]} -> {keys[node]} {_TRANSFER if node.kind == 'copy' else ''};")
                if source in unplaced and source.backend == split.backend:
                    lines.append(draw_node(source))
                    del unplaced[source]
        lines.append("}")
    lines += [draw_node(leaf, f"on {leaf.backend}") for leaf in unplaced]  # read only through copies

    kinds, used = {node.kind for node in everything}, {node.buffer for node in everything}
    rows = [
        [(kind, "white", text) for kind, (_, _, text) in _STYLES.items() if kind in kinds],
        [("weight", buffer_colours[name], f"buffer: {name}") for name in buffers if name in used],
        [("weight", backend_colours[name], f"backend: {name}") for name in backends],
    ]
    entries = [entry for row in rows for entry in row]
    lines += [
        'subgraph cluster_legend { label="legend";',
        *(draw(f"key{i}", *entry) for i, entry in enumerate(entries)),
    ]
    lines += [" -> ".join(f"key{i}" for i in range(len(entries))) + " [style=invis];", "}"]
    return "\n".join([*lines, *edges, "}\n"])


def colour(index: int, first_hue: float, saturation: float) -> str:
    """Hues a golden angle apart never repeat. The brightness steps too, for when they come close."""
    hue = (first_hue + index * 0.381966) % 1
    return f"{hue:.5f} {saturation:.2f} {1 - 0.08 * (index // 8 % 4):.2f}"


def _sources(node: PlanNode, everything: tuple[PlanNode, ...]) -> list[PlanNode]:
    """An input is listed once for each backend; any other name is unique."""
    named = [other for other in everything if other.name in node.inputs]
    return [other for other in named if other.kind != "input" or other.backend == node.backend]


def _quoted(*lines: str) -> str:
    """Names come from users, and must stay text."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\r": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
