"""Every small mechanical change to the engine's memory package."""

import ast
import copy
from dataclasses import dataclass
from pathlib import Path

import kvengine

PACKAGE = Path(kvengine.__file__).parent / "_memory"
PAIRS = [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Add, ast.Sub), (ast.And, ast.Or)]
PAIRS += [("min", "max"), ("any", "all")]
SWAPS = {ast.BitAnd: ast.BitOr, **dict(PAIRS), **{second: first for first, second in PAIRS}}


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    change: str
    """The changed line, or the statement that was dropped. It names the mutant wherever the line moves to."""
    source: str

    def __str__(self):
        return f"{self.file}:{self.line}: {self.change}"


def variants(node):
    if isinstance(node, ast.Compare):
        for i, op in enumerate(node.ops):
            if type(op) in SWAPS:
                yield ast.Compare(node.left, [*node.ops[:i], SWAPS[type(op)](), *node.ops[i + 1 :]], node.comparators)
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        swapped = copy.copy(node)
        swapped.op = SWAPS[type(node.op)]()
        yield swapped
    if isinstance(node, ast.Name) and node.id in SWAPS:
        yield ast.Name(SWAPS[node.id])
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield ast.Constant(node.value + 1)
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    is_store = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    if is_call or is_store or isinstance(node, ast.AugAssign):
        yield ast.Pass()


def spared(tree):
    """The nodes of error messages; and the -1 of a reshape, since NumPy takes any negative number alike."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise):
            yield from ast.walk(node)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "reshape":
            yield from (size.operand for size in node.args if isinstance(size, ast.UnaryOp))


def mutants():
    for path in sorted(PACKAGE.glob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        tree = ast.parse("".join(lines))
        skipped = set(spared(tree))
        for node in ast.walk(tree):
            for new in variants(node) if node not in skipped else ():
                is_compound = isinstance(node, ast.Compare | ast.BinOp | ast.BoolOp)
                text = f"({ast.unparse(new)})" if is_compound else ast.unparse(new)
                head = lines[node.lineno - 1][: node.col_offset]
                tail = lines[node.end_lineno - 1][node.end_col_offset :]
                source = "".join((*lines[: node.lineno - 1], head, text, tail, *lines[node.end_lineno :]))
                change = f"without {ast.unparse(node)}" if text == "pass" else f"{head}{text}{tail}".split("  #")[0]
                yield Mutant(path.name, node.lineno, change.strip(), source)
