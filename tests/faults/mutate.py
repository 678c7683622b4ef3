"""Mutation testing of the engine's memory package. Prints each mutant that neither the fuzzer nor the tests notice."""

import argparse
import ast
import copy
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvengine
from tests.faults.planting import HERE, ONE_OF_EACH_KIND, copy_sources, environment, run_hunter

PACKAGE = Path(kvengine.__file__).parent / "_memory"
SWAPS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.BitAnd: ast.BitOr,
}
ARCHS = [*ONE_OF_EACH_KIND, "bloom", "gpt-oss", "llama4", "gemma2"]
TESTS = ["test_decoding.py", "test_memory.py", "test_saved_state.py", "test_allocation.py"]
PATIENCE = 120


def variants(node):
    if isinstance(node, ast.Compare):
        for i, op in enumerate(node.ops):
            if type(op) in SWAPS:
                yield ast.Compare(node.left, [*node.ops[:i], SWAPS[type(op)](), *node.ops[i + 1 :]], node.comparators)
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        swapped = copy.copy(node)
        swapped.op = SWAPS[type(node.op)]()
        yield swapped
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield ast.Constant(node.value + 1)
    if isinstance(node, ast.AugAssign) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        yield ast.Pass()


def mutants():
    """Each as its file, a description, and the new source."""
    for path in sorted(PACKAGE.glob("*.py")):
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        tree = ast.parse("".join(lines))
        messages = {inner for node in ast.walk(tree) if isinstance(node, ast.Raise) for inner in ast.walk(node)}
        for node in ast.walk(tree):
            for new in variants(node) if node not in messages else ():
                text = ast.unparse(new) if isinstance(node, ast.stmt) else f"({ast.unparse(new)})"
                head = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
                tail = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
                yield path.name, f"{path.name}:{node.lineno}: {ast.unparse(node)} -> {text}", head + text + tail


def fate(mutant):
    """What notices it first."""
    file, _, source = mutant
    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(folder := Path(scratch))
        (folder / "kvengine/_memory" / file).write_text(source, encoding="utf-8")
        try:
            if run_hunter(folder, "engine", ARCHS, [("glance", 0)], timeout=PATIENCE)[0] is not None:
                return "the fuzzer"
            return "the tests" if tests_fail(folder) else "nothing"
        except AssertionError:
            return "a failed import"
        except subprocess.TimeoutExpired:
            return "a hang"


def tests_fail(folder):
    tests = [str(HERE.parent / "engine" / name) for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "-k", "not simulated", *tests]
    done = subprocess.run(command, env=environment(folder), capture_output=True, check=False, timeout=PATIENCE)
    return done.returncode != 0


def main():
    parser = argparse.ArgumentParser(prog="ci/mutate", description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], metavar="FILE:LINE", help="mutants whose place starts so")
    parser.add_argument("--sample", type=int, metavar="N", help="a random N of them, the same each time")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if (alarm := fate(("kv.py", "", (PACKAGE / "kv.py").read_text(encoding="utf-8")))) != "nothing":
        sys.exit(f"the unchanged engine is faulted by {alarm}, so no mutant can be judged")
    chosen = [mutant for mutant in mutants() if mutant[1].startswith(tuple(arguments.only))]
    random.Random(0).shuffle(chosen)
    print(f"{len(chosen)} mutants", flush=True)
    chosen, fates = chosen[: arguments.sample], Counter()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for mutant, noticed_by in zip(chosen, pool.map(fate, chosen), strict=True):
            fates[noticed_by] += 1
            if noticed_by != "the fuzzer":
                print(f"[{fates.total()}] noticed by {noticed_by}: {mutant[1]}", flush=True)
    print(", ".join(f"noticed by {name}: {count}" for name, count in fates.items()))


if __name__ == "__main__":
    main()
