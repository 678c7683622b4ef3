"""Every model that a case can name: those the engine has an architecture for, and the rest."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kvcheck.models.tiny import tiny_model
from kvengine import Model, ModelError
from kvengine.ext import MemorySpec, Source, architectures, find_architecture


class AnyModel(Protocol):
    """What the harness needs of a model. A `kvengine.Model` is one, and the only kind that the exact oracle judges."""

    @property
    def arch(self) -> str: ...

    @property
    def n_vocab(self) -> int: ...

    @property
    def memory_spec(self) -> MemorySpec: ...

    def __hash__(self) -> int: ...

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        """A GGUF file if `path` ends in .gguf, else a Hugging Face folder. `ModelError` if it lacks that format."""


@dataclass(frozen=True)
class Listing:
    name: str
    memory: str
    oracle: str
    formats: tuple[str, ...]


def canonical_name(arch: str) -> str:
    """Raises `ModelError`, with suggestions, for an unknown name."""
    return find_architecture(arch).name


def build_model(arch: str, settings: Mapping[str, Any]) -> AnyModel:
    """`settings` holds the seed and hyperparameters of a tiny model, or else the `path` of a real one. Cached."""
    if "path" not in settings:
        return tiny_model(arch, **settings)
    if len(settings) > 1 or not isinstance(settings["path"], str):
        raise ModelError("a model's path must be text, and leaves no seed or hyperparameter to choose")
    model = open_model(Path(settings["path"]))
    if model.arch != canonical_name(arch):
        raise ModelError(f"{settings['path']} is a {model.arch} model, not {arch}")
    return model


def open_model(path: Path) -> AnyModel:
    return _opened(path, path.stat().st_mtime_ns if path.exists() else 0)


@functools.lru_cache(maxsize=1)
def _opened(path: Path, modified: int) -> AnyModel:
    return Model.load(path)


def hparam_draws(arch: str, settings: Mapping[str, Any]) -> Mapping[str, tuple[Any, ...]]:
    """The hyperparameters worth varying, each with its usual value first."""
    model = build_model(arch, settings)
    return type(model.hparams).draws() if isinstance(model, Model) and "path" not in settings else {}


def listings() -> list[Listing]:
    return [
        Listing(
            a.name, a.create_memory(a.load_hparams(Source({}))).kind, "exact", ("gguf", "hf")[: 1 + bool(a.hf_type)]
        )
        for a in architectures()
    ]
