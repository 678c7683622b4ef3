"""What the commands do: one module each, with a `main` that returns the exit status."""

import importlib
import sys
from typing import Any

from kvcheck.errors import UsageError
from kvcheck.models.plugins import import_plugins
from kvengine import EngineError

PASSED, FINDINGS, BAD_USE, INTERRUPTED = 0, 1, 2, 130


def call(command: str, arguments: dict[str, Any]) -> int:
    try:
        import_plugins()
        status: int = importlib.import_module(f"{__name__}.{command}").main(**arguments)
    except BrokenPipeError:
        raise  # the reader has had enough, and the argument parser ends quietly on this
    except (UsageError, EngineError, OSError) as error:
        print(f"kvcheck: {error}", file=sys.stderr)
        return BAD_USE
    return status
