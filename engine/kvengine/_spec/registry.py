"""Finding an architecture by name."""

import functools
import importlib
import pkgutil
import re
from typing import Any, TypeVar

from kvengine._errors import ModelError, unknown
from kvengine._spec.architecture import Architecture

A = TypeVar("A", bound=type[Architecture[Any]])

_registered: dict[str, Architecture[Any]] = {}
_unknown = functools.lru_cache(maxsize=64)(unknown)
"""Suggestions take milliseconds, and callers ask again and again whether a name is one of these."""


def register(architecture: A) -> A:
    """Make an architecture known by its names. Use it as a class decorator."""
    if not architecture.__module__.startswith("kvengine."):
        _import_built_in()  # so that a clash is reported here, and not by a later look-up
    taken = type(_registered.get(architecture.name))
    if architecture.name in _registered and (taken.__module__, taken.__name__) != (
        architecture.__module__,
        architecture.__name__,
    ):
        raise ModelError(f"the architecture {architecture.name!r} is already registered, by {taken.__module__}")
    _registered[architecture.name] = architecture()
    return architecture


def architectures() -> list[Architecture[Any]]:
    """All that are built in, registered, or named by a `kvengine.architectures` entry point."""
    _import_built_in()
    _import_entry_points()
    return [_registered[name] for name in sorted(_registered)]


def find_architecture(name: str) -> Architecture[Any]:
    """By its GGUF or Hugging Face name, in any letter case."""
    wanted = folded_name(name)
    # Each step is slower than the one before, and rarely needed.
    for load in (functools.partial(_import_built_in, wanted), _import_built_in, _import_entry_points):
        load()
        for architecture in _registered.values():
            if wanted in map(folded_name, _names(architecture)):
                return architecture
    spellings = frozenset(spelling for architecture in _registered.values() for spelling in _names(architecture))
    raise ModelError(_unknown("architecture", name, spellings))


def _names(architecture: Architecture[Any]) -> list[str]:
    return [name for name in (architecture.name, architecture.hf_type) if name]


@functools.lru_cache(maxsize=1024)
def folded_name(name: str) -> str:
    """The same for every spelling of an architecture's name."""
    return re.sub(r"[-_ ]", "", name.lower())


@functools.lru_cache(maxsize=64)
def _import_built_in(only: str | None = None) -> None:
    """With `only`, the families that this name begins with."""
    package = importlib.import_module("kvengine._architectures")
    for module in pkgutil.iter_modules(package.__path__):
        if only is None or only.startswith(folded_name(module.name)):
            importlib.import_module(f"{package.__name__}.{module.name}")


@functools.cache
def _import_entry_points() -> None:
    from importlib.metadata import entry_points  # slower to import than a tiny model is to build

    for entry in entry_points(group="kvengine.architectures"):
        register(entry.load())
