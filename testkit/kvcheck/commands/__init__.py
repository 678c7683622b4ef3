"""What the commands do: one module each, with a `main` that returns the exit status."""

import importlib
import inspect
import sys
from typing import Any, TypeVar

from kvcheck.errors import UsageError, as_usage_errors, printable
from kvcheck.models.plugins import import_plugins
from kvengine import EngineError

PASSED, FINDINGS, BAD_USE, INTERRUPTED = 0, 1, 2, 130
T = TypeVar("T")


def call(command: str, arguments: dict[str, Any]) -> int:
    try:
        with as_usage_errors():
            import_plugins()
            status: int = importlib.import_module(f"{__name__}.{command}").main(**arguments)
    except BrokenPipeError:
        raise  # the reader has had enough, and the argument parser ends quietly on this
    except (UsageError, EngineError, OSError) as error:
        complain(error)
        return BAD_USE
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def taken_from(arguments: dict[str, Any], kind: type[T]) -> T:
    """A dataclass, of those arguments that are its fields."""
    return kind(**{name: value for name, value in arguments.items() if name in inspect.signature(kind).parameters})


def complain(trouble: object) -> None:
    print(printable(f"kvcheck: {trouble}"), file=sys.stderr)
