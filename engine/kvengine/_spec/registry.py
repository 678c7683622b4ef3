"""Finding an architecture by name."""

import functools
import importlib
import importlib.metadata
import pkgutil
import re
from typing import Any, TypeVar

from kvengine._errors import ModelError, unknown
from kvengine._spec.architecture import Architecture

A = TypeVar("A", bound=type[Architecture[Any]])

_registered: dict[str, Architecture[Any]] = {}


def register(architecture: A) -> A:
    """Make an architecture known by its names. Use it as a class decorator."""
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
    for load in (_import_built_in, _import_entry_points):  # scanning for entry points is slow, and rarely needed
        load()
        for architecture in _registered.values():
            if _folded(name) in map(_folded, filter(None, (architecture.name, architecture.hf_type))):
                return architecture
    raise ModelError(unknown("architecture", name, _registered))


def _folded(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


@functools.cache
def _import_built_in() -> None:
    package = importlib.import_module("kvengine._architectures")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


@functools.cache
def _import_entry_points() -> None:
    for entry in importlib.metadata.entry_points(group="kvengine.architectures"):
        register(entry.load())
