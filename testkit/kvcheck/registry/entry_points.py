"""The targets that installed packages register, kvcheck's own among them."""

import contextlib
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvcheck.errors import UsageError
from kvengine import BackendError
from kvengine.ext import unknown

GROUP = "kvcheck.targets"


def registered() -> Mapping[str, str]:
    """The `module:attribute` of each, by name. Nothing is imported."""
    return _registered(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _registered(path: tuple[str, ...]) -> Mapping[str, str]:
    """No plugin can take the name of one of kvcheck's."""
    points = importlib.metadata.entry_points(group=GROUP)
    references: dict[str, str] = {}
    for point in sorted(points, key=lambda point: not is_built_in(point.module)):
        references.setdefault(point.name.lower(), f"{point.module}:{point.attr}")
    return references


def is_built_in(reference: str) -> bool:
    return package_of(reference) == "kvcheck"


def package_of(reference: str) -> str:
    return re.split(r"[.:]", reference)[0]


def reference_to(name: str) -> str:
    if ":" in name:
        return name
    if not registered():
        raise UsageError("no target is registered here, not even kvcheck's own. In a clone of kvcheck: pip install .")
    if name.lower() not in registered():
        raise UsageError(unknown("target", name, [*registered(), "module:attribute"]))
    return registered()[name.lower()]


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Whatever goes wrong in a target's own code is an error of the set-up, and of that target alone."""
    try:
        yield
    except (UsageError, BackendError) as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:
        raise UsageError(f"the target {name} cannot be loaded: {type(error).__name__}: {error}") from None


def imported(name: str, reference: str) -> Any:
    """A target's class, or the target itself."""
    if name == reference and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module, _, attribute = reference.rpartition(":")
    with loading(name):
        return getattr(importlib.import_module(module), attribute)
