"""Runs the program of this folder that is named first, or lists them all."""

import ast
import runpy
import sys
from pathlib import Path

PROGRAMS = {
    path.stem.replace("_", "-"): path
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if '\nif __name__ == "__main__":' in path.read_text(encoding="utf-8")
}


def listing() -> str:
    docstrings = {name: ast.get_docstring(ast.parse(path.read_bytes())) or "" for name, path in PROGRAMS.items()}
    lines = [f"  {name:<21}{text.splitlines()[0]}" for name, text in docstrings.items()]
    return "\n".join(("usage: tools/run NAME [ARGUMENTS]", *lines))


name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
if name in PROGRAMS:
    runpy.run_module(f"tools.{PROGRAMS[name].stem}", run_name="__main__", alter_sys=True)
elif name in ("-h", "--help"):
    print(listing())
else:
    print(f"there is no program {name!r}\n{listing()}", file=sys.stderr)
    sys.exit(2)
