"""A case: a tiny model, the options of a context, and operations."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kvcheck.cases.cache_types import CACHE_TYPES, coarser
from kvcheck.cases.control import Control
from kvcheck.cases.operation import Operation
from kvcheck.errors import UsageError
from kvcheck.models.building import build_model
from kvcheck.models.protocol import AnyModel
from kvcheck.models.served import SERVED
from kvcheck.native.build import Build
from kvengine import MemoryOptions, OptionError
from kvengine.ext import unknown

SPLIT_MODES = ("none", "layer", "row", "tensor")


@dataclass(frozen=True, kw_only=True)
class ContextOptions(MemoryOptions):
    """A target ignores the options that it does not have."""

    CACHE_TYPES: ClassVar = CACHE_TYPES

    cache: str = "default"
    """Which of its cache implementations a target uses, where it has several."""
    flash_attn: bool = False
    poison: bool = False
    n_gpu_layers: int | None = None
    max_kv_size: int | None = None
    """A token sees no more than so many: the first 4, and the latest. Only self-replay can judge that."""
    cache_type_v: str | None = None
    """That of the values, where it is not `cache_type`."""
    kv_offload: bool = True
    """Whether a layer's cache lies on its device. Otherwise it stays on the host."""
    split_mode: str = "none"
    """How the model is divided between two devices."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("flash_attn", "poison", "kv_offload"):
            if type(getattr(self, name)) is not bool:
                raise OptionError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.cache_type_v not in (None, *CACHE_TYPES):
            raise OptionError(unknown("cache_type_v", self.cache_type_v, CACHE_TYPES))
        if self.split_mode not in SPLIT_MODES:
            raise OptionError(unknown("split_mode", self.split_mode, SPLIT_MODES))
        if not isinstance(self.cache, str):
            raise OptionError(f"cache must be a name, not {self.cache!r}")
        if self.n_gpu_layers is not None and (type(self.n_gpu_layers) is not int or self.n_gpu_layers < 0):
            raise OptionError(f"n_gpu_layers must be a whole number from 0, or null, not {self.n_gpu_layers!r}")
        if self.max_kv_size is not None and (type(self.max_kv_size) is not int or self.max_kv_size < 5):
            raise OptionError(f"max_kv_size must be a whole number from 5, or null, not {self.max_kv_size!r}")

    @property
    def coarsest_type(self) -> str:
        return coarser(self.cache_type, self.cache_type_v)

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}


class ServerOptions:
    """A server's options. Its target knows their names and defaults, so this holds only those that are given."""

    def __init__(self, **given: Any) -> None:
        vars(self).update(given)

    def changed(self) -> dict[str, Any]:
        return dict(vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServerOptions) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self)))

    def __repr__(self) -> str:
        return f"ServerOptions({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


PATH_SETTINGS = ("path", "like", SERVED)
"""The model settings that say where it comes from."""
VERBATIM = (*PATH_SETTINGS, "connector", "connector_config")
"""The settings whose values keep their capitals."""
OPTION_NAMES = tuple(option.name for option in dataclasses.fields(ContextOptions))


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The hyperparameters, and the context options."""
    options = {name: value for name, value in settings.items() if name in OPTION_NAMES}
    return {name: value for name, value in settings.items() if name not in options}, options


@dataclass(frozen=True)
class Case:
    arch: str
    ops: tuple[Operation, ...]
    model: Mapping[str, Any] = field(default_factory=dict)
    """A tiny model's seed and hyperparameters, or a real one's `path`."""
    context: ContextOptions | ServerOptions = field(default_factory=ContextOptions)
    self_replay: bool = False
    """Judge by self-replay even if the model has an exact oracle."""
    strict: bool = False
    """Send operations that run into the target's quirks."""
    exact: bool = field(default=False, kw_only=True)
    """Put no difference down to the target's arithmetic, since another build agrees with the oracle."""
    control: Control | None = field(default=None, kw_only=True)
    """This and `leniency` are for one run, and no part of the file."""
    leniency: float = field(default=1, kw_only=True)
    """A factor on the tolerance, to look past a small fault of the baseline for a larger one."""
    build: Build | None = field(default=None, compare=False, repr=False)
    """The llama.cpp that completes a long-tail model. It comes from the target, and is no part of the file."""

    def __post_init__(self) -> None:
        plain = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in self.model.items()
        }
        object.__setattr__(self, "model", plain)

    @property
    def memory_options(self) -> ContextOptions:
        """Its context, for code of the memory level."""
        if isinstance(self.context, ServerOptions):
            raise UsageError("the case has requests, and the target is no server; choose another --target")
        return self.context

    def aside(self, ops: Sequence[Operation], context: ContextOptions | ServerOptions) -> "Case":
        """Another case on the same model, for a measurement."""
        return dataclasses.replace(self, ops=tuple(ops), context=context, control=None, leniency=1)

    def build_model(self) -> AnyModel:
        return build_model(self.arch, self.model, self.build)


def first_mistake(case: Case) -> str | None:
    made: set[str | None] = set()
    for number, op in enumerate(case.ops, 1):
        if mistake := op.mistake(made):
            return f"step {number} {mistake}"
        made.add(op.makes())
    return None


def spliced(case: Case, start: int, stop: int, *ops: Operation) -> Case:
    """With these operations in place of those from `start` to `stop`."""
    return dataclasses.replace(case, ops=(*case.ops[:start], *ops, *case.ops[stop:]))


def renamed(case: Case, ids: Mapping[int, int], start: int = 0) -> Case:
    return spliced(case, start, len(case.ops), *(op.renamed(ids) for op in case.ops[start:]))
