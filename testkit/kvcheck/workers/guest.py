"""A worker in another Python environment, which needs only its engine: kvcheck and its dependencies are lent to it.

That interpreter runs this file as a script, so it imports nothing of kvcheck's until the loan is made.
"""

import contextlib
import json
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path


def command(python: str, plugins: Sequence[str]) -> list[str]:
    own = {"kvcheck", "kvengine", *plugins}
    files = [Path(spec.origin) for spec in map(find_spec, own) if spec and spec.origin]
    homes = [str(file.parents[1] if file.stem == "__init__" else file.parent) for file in files]
    needed = _needed_by("kvcheck")
    modules = [name for name, owners in metadata.packages_distributions().items() if needed & {*map(_plain, owners)}]
    return [python, "-P", __file__, json.dumps([list(own), homes, modules, sys.path])]


def _needed_by(distribution: str) -> set[str]:
    with contextlib.suppress(metadata.PackageNotFoundError):  # as one that is for another platform is
        names = {_plain(line) for line in metadata.requires(distribution) or () if "extra ==" not in line}
        return names.union(*map(_needed_by, names))
    return set()


def _plain(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


@dataclass
class _Loan:
    modules: Collection[str]
    folders: Sequence[str]

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self.folders) if name in self.modules else None


if __name__ == "__main__":
    _own, _homes, _dependencies, _path = json.loads(sys.argv.pop(1))
    sys.meta_path = [_Loan(_own, _homes), *sys.meta_path, _Loan(_dependencies, _path)]

    from kvcheck.workers.main import main

    main()
