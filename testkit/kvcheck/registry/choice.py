"""Naming a target with its arguments, so that another process can make the same one."""

import contextlib
import importlib.metadata
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Any, cast

from kvcheck.errors import UsageError
from kvcheck.protocols.declarations import AnyTarget, Declarations, Preloading, declared, devices_of
from kvcheck.protocols.memory import Target
from kvcheck.protocols.serving import SERVING_METHODS, ServingTarget
from kvcheck.registry.arguments import converted, parameters_of
from kvcheck.registry.entry_points import imported, is_built_in, loading, reference_to, registered

SHORT_FLAGS = ("backend", "lib", "url")
"""The arguments that have a flag of their own, besides `--with`."""


@dataclass(frozen=True)
class TargetChoice:
    name: str
    """That of a registered target, or `module:attribute`."""
    reference: str
    """Where it is. Another environment may not know its name."""
    arguments: Mapping[str, Any]
    python: str | None = None
    """The interpreter of another environment, whose engine is meant."""

    def baseline(self, arguments: Mapping[str, Any], python: str | os.PathLike[str] | None) -> "TargetChoice | None":
        """The same target with some other arguments, or in the environment of another interpreter."""
        if not arguments and python is None:
            return None
        other = replace(self, arguments={**self.arguments, **arguments})
        if python is None:
            return other
        if is_built_in(self.reference) and not self.is_lent:  # it would be compared with itself
            raise UsageError(
                f"--baseline-python is for an engine that is installed in Python, which {self.name} is not. "
                "Name the baseline with --baseline-lib or --baseline-with"
            )
        return replace(other, python=_interpreter(os.fspath(python)))

    @property
    def is_lent(self) -> bool:
        """Whether another environment gets our copy of the target, as it does where the engine is a package apart."""
        return bool(declared(imported(self.name, self.reference)).distribution)

    def words(self) -> list[str]:
        """Those that name it on the command line."""
        words = ["--target", self.name]
        for name, value in self.arguments.items():
            words += [f"--{name}", str(value)] if name in SHORT_FLAGS else ["--with", f"{name}={value}"]
        return words

    def before_fork(self) -> None:
        """A module that is not registered was promised nothing, and may start a device as it is imported."""
        with contextlib.suppress(UsageError):  # the first case will say it
            if self.name != self.reference and isinstance(imported(self.name, self.reference), Preloading):
                cast(Preloading, self.make()).before_fork()

    def make(self) -> Target:
        found = imported(self.name, self.reference)
        with loading(self.name):
            keywords = self._keywords(found)
            _require_installed(declared(found))
            target = as_target(found(**keywords) if isinstance(found, type) else found, self.name)
            if self.backend != "cpu":
                self._device_among(devices_of(target))
        if "backend" in keywords and self.backend != "cpu":
            _MADE[id(target)] = target, self
        return target

    @property
    def backend(self) -> str:
        return str(self.arguments.get("backend", "cpu")).lower()

    def _device_among(self, devices: Sequence[str]) -> str:
        """As the target spells it. A target that declares none may take any."""
        for device in devices:
            if device.lower() == self.backend:
                return device
        if devices:
            raise UsageError(f"for {self.name}: unknown backend {self.backend!r}; here it has {', '.join(devices)}")
        return str(self.arguments["backend"])

    def _keywords(self, found: Any) -> dict[str, Any]:
        parameters, given, devices = parameters_of(found), dict(self.arguments), declared(found).devices
        if "backend" in given:
            given["backend"] = self._device_among(devices)
        if "backend" not in parameters and given.get("backend") in (devices or ("cpu",)):
            del given["backend"]
        if stray := [name for name in given if name not in parameters]:
            raise self._stray(stray[0], parameters)
        if missing := [
            name for name, each in parameters.items() if each.default is Parameter.empty and name not in given
        ]:
            raise UsageError(f"{self.name} needs --with {missing[0]}=VALUE")
        return {name: converted(found, name, value) for name, value in given.items()}

    def _stray(self, argument: str, parameters: Collection[str]) -> UsageError:
        problem = f"{self.name} has no argument {argument!r}; it takes {', '.join(parameters) or 'none'}"
        takers = []
        for name, reference in registered().items():
            with contextlib.suppress(UsageError):
                takers += [name] if argument in parameters_of(imported(name, reference)) else []
        return UsageError(f"{problem}. That one needs --target {' or '.join(takers)}" if takers else problem)


_MADE: dict[int, tuple[object, TargetChoice]] = {}
"""The target is kept so that no other takes its id."""


def choice_of(target: object) -> TargetChoice | None:
    """What made it, if it runs on a device. The same target can then be had on the CPU."""
    return _MADE[id(target)][1] if id(target) in _MADE else None


def choose(name: str, arguments: Mapping[str, Any] | None = None, /, **short: Any) -> TargetChoice:
    """`short` has the values of the flags that stand for an argument, or None."""
    return TargetChoice(name, reference_to(name), joined(arguments, **short))


def joined(arguments: Mapping[str, Any] | None, /, **short: Any) -> dict[str, Any]:
    together = {name.replace("-", "_"): value for name, value in (arguments or {}).items()}
    for name, value in short.items():
        if value is not None and together.setdefault(name, value) != value:
            raise UsageError(f"the argument {name} is given twice, and only one can count")
    return together


def as_target(target: AnyTarget | TargetChoice | str, name: str = "") -> Target:
    """From a name, a class or an object."""
    if isinstance(target, str | TargetChoice):
        return (choose(target) if isinstance(target, str) else target).make()
    made = target() if isinstance(target, type) else target
    if not isinstance(made, Target | ServingTarget):
        methods = SERVING_METHODS if hasattr(made, "start") else ("capabilities", "open")
        missing = [part for part in ("name", *methods) if not hasattr(made, part)]
        raise UsageError(f"{name or repr(target)} is not a target: it lacks {', '.join(missing)}")
    return cast(Target, made)  # above `level_of`, only what the two levels have in common is used


def _require_installed(declarations: Declarations) -> None:
    name = declarations.distribution
    if name and not any(importlib.metadata.distributions(name=name)):
        raise UsageError(f"{name} is not installed. To get it: {declarations.install or f'pip install {name}'}")


def _interpreter(python: str) -> str:
    places = [str(Path(python).expanduser() / inside) for inside in ("", "bin/python", "Scripts/python.exe")]
    for found in filter(None, map(shutil.which, (python, *places))):
        return str(Path(found).absolute())  # resolving a link would leave the environment
    raise UsageError(f"--baseline-python {python} is neither an interpreter nor an environment")
