"""What a target of either level may say about itself."""

import functools
import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.native.build import Build
from kvcheck.protocols.memory import Target
from kvcheck.protocols.serving import ServingTarget

AnyTarget = Target | ServingTarget
EXAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class Declarations:
    """A target declares each by having an attribute of that name. It needs no base class."""

    devices: Sequence[str] = ()
    """What `--backend` may be, in any case of letters. The choice goes to the constructor's `backend`, if it has one.

    Where they depend on the machine, this is a property. It is read only for a backend other than "cpu".
    """
    backend: str = "cpu"
    """The one that it runs on. A known finding may be for some only."""
    isolated: bool = False
    """Whether it needs a worker process even under pytest, so that a crash or a hang is a finding."""
    examples: int = EXAMPLES
    """How many cases a default run draws for each architecture."""
    slow_options: Sequence[str] = ()
    """A server's options whose other values make it many times slower. Only drawn cases vary them."""
    model_format: str | None = None
    """Which form of a long-tail model it loads: "gguf", "hf" or "mlx"."""
    build: Build | None = None
    """The llama.cpp that completes a long-tail model."""
    distribution: str = ""
    """The Python package that is its engine, if the target comes in another. It gives the default `version`."""
    releases: Sequence[str] = ()
    """Those of its engine that it has been run on."""
    catalogue: Path | None = None
    """A folder with a TOML file for each fault that has been found in its engine. A run replays them first."""
    replaces: Sequence[str] = ()
    """The parts of its engine for which it stands in. If the simplest case fails, the engine is then not blamed."""
    install: str = ""
    """How to get its engine."""


@runtime_checkable
class Reproducing(Protocol):
    def reproducer(self, case: Case, outcome: Outcome, folder: Path) -> str:
        """Write the model, and a program that shows the fault with this engine alone. Return the command to run there.

        `outcome.sent` has the steps, probes included; the last is the one that failed. The program exits with a
        status other than 0 if the fault shows: by printing FAULT, by failing an assertion, or as the case failed.
        """


@runtime_checkable
class Launching(Protocol):
    def command_line(self, case: Case) -> str:
        """What starts the server for a case, in the folder of its reproducer. An issue's text gives it."""


@runtime_checkable
class Placing(Protocol):
    def cache_on(self, case: Case) -> Sequence[str]:
        """The devices, the CPU among them, that held the cache of a case which has just run on a device."""


@runtime_checkable
class Switching(Protocol):
    def switches(self) -> Sequence[str]:
        """Values of its `switch` argument. Each turns off a part of the backend, and is tried on a device's fault."""


@runtime_checkable
class Preloading(Protocol):
    def before_fork(self) -> None:
        """Slow work that each fresh process of a worker should inherit. It must start no thread and no device."""


def declared(target: object) -> Declarations:
    """Of a target, or of its class."""
    names = [each.name for each in fields(Declarations) if not _is_asked(target, each.name)]
    given = {name: getattr(target, name) for name in names if hasattr(target, name)}
    if not isinstance(given.get("build"), Build):  # it may well have a method of that name
        given.pop("build", None)
    return Declarations(**given)


def devices_of(target: object) -> Sequence[str]:
    """Unlike `declared`, it reads a property, which may start the engine."""
    is_asked = _is_asked(target, "devices") and not isinstance(target, type)
    return tuple(cast(Any, target).devices) if is_asked else declared(target).devices


def _is_asked(target: object, name: str) -> bool:
    own = getattr(target if isinstance(target, type) else type(target), name, None)
    return name == "devices" and isinstance(own, property | functools.cached_property)


def version_of(target: object) -> str:
    """What reports name, and known findings are matched by."""
    if hasattr(target, "version"):
        return str(target.version)
    distribution = declared(target).distribution
    return importlib.metadata.version(distribution) if distribution else "unknown"
