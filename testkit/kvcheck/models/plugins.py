"""Importing a user's own architectures, in the command line's process and in each worker."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

from kvcheck.errors import UsageError

VARIABLE = "KVCHECK_PLUGINS"


def import_plugins() -> None:
    """The variable holds paths of Python files, or module names, joined as in PATH."""
    for entry in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        try:
            if entry.endswith(".py"):
                _import_file(Path(entry))
            else:
                importlib.import_module(entry)
        except Exception as error:
            raise UsageError(
                f"{entry}, named in {VARIABLE}, cannot be imported: {type(error).__name__}: {error}"
            ) from None


def _import_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"kvcheck_plugin_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
