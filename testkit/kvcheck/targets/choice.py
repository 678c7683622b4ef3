"""Naming a target, so that another process can make the same one."""

import contextlib
import importlib
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from kvcheck.errors import UsageError
from kvcheck.targets.protocol import Target
from kvcheck.targets.serving.protocol import ServingTarget
from kvcheck.targets.vllm import release
from kvengine import BackendError
from kvengine.ext import unknown

_LIBRARIES = {
    "engine": "kvcheck.targets.engine:EngineTarget",
    "llama.cpp": "kvcheck.targets.llama_cpp.target:LlamaCppTarget",
    "transformers": "kvcheck.targets.transformers.target:TransformersTarget",
    "mlx-lm": "kvcheck.targets.mlx_lm.target:MlxLmTarget",
}
SERVERS = {
    "server": "kvcheck.targets.server.target:ServerTarget",
    "llama-server": "kvcheck.targets.llama_cpp.server_target:LlamaServerTarget",
    "transformers-batching": "kvcheck.targets.transformers.batching_target:BatchingTarget",
    "mlx-lm-server": "kvcheck.targets.mlx_lm.server_target:MlxServerTarget",
    "vllm": "kvcheck.targets.vllm.target:VllmTarget",
    "openai": "kvcheck.targets.openai.target:OpenAiTarget",
}
BUILT_IN = _LIBRARIES | SERVERS
_FROM_A_BUILD = ("llama.cpp", "llama-server")


@dataclass(frozen=True)
class TargetChoice:
    name: str = "engine"
    """A built-in target, or `module:attribute`."""
    backend: str = "cpu"
    lib: str | None = None
    url: str | None = None
    python: str | None = None
    """The interpreter of another environment, whose engine is meant."""

    def baseline(self, lib: str | None, python: str | None) -> "TargetChoice | None":
        """The same target in another build, or in the environment of another interpreter."""
        is_built = self.name.lower() in _FROM_A_BUILD
        if lib is not None and not is_built:
            raise UsageError("--baseline-lib names a llama.cpp build, so it needs --target llama.cpp or llama-server")
        if python is None:
            return None if lib is None else replace(self, lib=lib)
        if is_built:
            raise UsageError(f"{self.name} takes its baseline from --baseline-lib, which may name a Python environment")
        if self.name.lower() in ("engine", "server", "openai"):
            raise UsageError(
                f"--baseline-python is for an engine that is installed in Python, which {self.name} is not"
            )
        places = (Path(python).expanduser() / inside for inside in ("", "bin/python", "Scripts/python.exe"))
        if (found := next(filter(None, map(shutil.which, (python, *map(str, places)))), None)) is None:
            raise UsageError(f"--baseline-python {python} is neither an interpreter nor an environment")
        return replace(self, python=str(Path(found).absolute()))  # resolving a link would leave the environment

    def arguments(self) -> list[str]:
        """Those that name it on the command line."""
        flags = {"--target": self.name, "--backend": self.backend, "--lib": self.lib, "--url": self.url}
        return [
            word for flag, value in flags.items() if value and value not in ("engine", "cpu") for word in (flag, value)
        ]

    def prepare(self) -> None:
        """Do the slow part of `make` that is safe before a fork."""
        if self.name.lower() == "llama.cpp":
            self.make()  # it reads the header, and loads no library
            importlib.import_module("gguf")
        elif self.name.lower() == "vllm":  # on a busy machine, its import would count as a step that hangs
            with contextlib.suppress(UsageError):  # the first case says it
                release.load()

    def make(self) -> Target:
        name = self.name.lower()
        if self.lib is not None and name not in _FROM_A_BUILD:
            raise UsageError("--lib names a llama.cpp build, so it needs --target llama.cpp or llama-server")
        if self.url is not None and name != "openai":
            raise UsageError("--url names a running server, so it needs --target openai")
        if name in BUILT_IN:
            arguments = filter(None, (self.backend, self.lib, self.url))
            try:
                return _check(_import(BUILT_IN[name])(*arguments), name)  # type: ignore[operator]
            except BackendError as error:
                raise UsageError(str(error)) from None
        if ":" not in self.name:
            raise UsageError(unknown("target", self.name, [*BUILT_IN, "module:attribute"]))
        if self.backend != "cpu":
            raise UsageError("--backend applies to the built-in targets only")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            found = _import(self.name)
            found = found() if isinstance(found, type) else found
        except (Exception, SystemExit) as error:
            raise UsageError(f"the target {self.name} cannot be loaded: {type(error).__name__}: {error}") from None
        return _check(found, self.name)


def _import(reference: str) -> object:
    module, _, attribute = reference.rpartition(":")
    return getattr(importlib.import_module(module), attribute)


def _check(found: object, name: str) -> Target:
    if not isinstance(found, Target | ServingTarget):
        parts = ("options", "features", "start") if hasattr(found, "start") else ("capabilities", "open")
        missing = [part for part in ("name", *parts) if not hasattr(found, part)]
        raise UsageError(f"{name} is not a target: it lacks {', '.join(missing)}")
    return cast(Target, found)  # above `level_of`, only what the two have in common is used


def as_target(target: Target | ServingTarget | TargetChoice | str) -> Target:
    """From a name, a class or an object."""
    if isinstance(target, str | TargetChoice):
        return (TargetChoice(target) if isinstance(target, str) else target).make()
    return _check(target() if isinstance(target, type) else target, repr(target))
