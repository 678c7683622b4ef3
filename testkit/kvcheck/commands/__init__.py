"""What the commands do: one module each, with a `main` that returns the exit status."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.models.plugins import import_plugins
from kvengine import EngineError

PASSED, FINDINGS, BAD_USE, INTERRUPTED = 0, 1, 2, 130


def call(command: str, arguments: dict[str, Any]) -> int:
    try:
        with _using_build(arguments.get("lib")):
            import_plugins()
            status: int = importlib.import_module(f"{__name__}.{command}").main(**arguments)
    except BrokenPipeError:
        raise  # the reader has had enough, and the argument parser ends quietly on this
    except (UsageError, EngineError, OSError) as error:
        print(f"kvcheck: {error}", file=sys.stderr)
        return BAD_USE
    return status


@contextlib.contextmanager
def _using_build(lib: str | None) -> Iterator[None]:
    """Long-tail models need the llama.cpp build too, here and in workers. They look in the environment."""
    name, before = "KVCHECK_LLAMA_CPP", os.environ.get("KVCHECK_LLAMA_CPP")
    if lib:
        os.environ[name] = lib
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
