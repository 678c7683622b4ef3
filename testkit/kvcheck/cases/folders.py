"""Finding the case files in a folder, which may hold reports and models too."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from kvcheck.cases.text_files import read_text
from kvcheck.errors import UsageError


def case_files(paths: Iterable[Path]) -> list[Path]:
    """Each once. A folder stands for the cases in it and below it."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = sorted(filter(is_case_file, path.rglob("*"))) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{path} holds no case: no .json file with an architecture and operations")
        files |= {file.resolve(): file for file in found}
    return list(files.values())


def is_case_file(path: Path) -> bool:
    """One that cannot be read counts, so that a slip in a case is reported and not passed over."""
    if path.suffix.lower() != ".json" or path.name.startswith(".") or path.is_dir():
        return False
    with contextlib.suppress(UsageError, OSError, ValueError, RecursionError):
        data = json.loads(read_text(path))
        return isinstance(data, dict) and bool({"arch", "ops"} & {key.strip().lower() for key in data})
    return True
