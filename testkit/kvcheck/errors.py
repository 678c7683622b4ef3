"""Errors that are the user's to fix. The command line prints them and exits with status 2."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from kvcheck.api_key import redacted
from kvengine import EngineError

_PACKAGE = f"{Path(__file__).parent}{os.sep}"
_SLIPS = (TypeError, ValueError, AttributeError, LookupError, NameError, ArithmeticError)


class UsageError(Exception):
    """Bad input, or a set-up that cannot run."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class OwnFault(UsageError):
    """kvcheck itself, or an adapter, has gone wrong. The engine is not to blame."""


class CaseError(UsageError, ValueError):
    """A case is not valid."""


class Unsupported(UsageError):
    """A target cannot run this model or these options. A search skips the case and says why."""


class Inconclusive(UsageError):
    """Too little was checked to say that the target passes."""


class OutOfTime(BaseException):
    """The run's time is up. Like Ctrl-C, it passes through whatever is under way."""


def printable(text: str) -> str:
    """An engine's words, with control characters and lone surrogates spelled out."""
    return re.sub(r"[^\t\n -~\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", lambda m: ascii(m[0])[1:-1], text)


def is_for_the_caller(error: BaseException) -> bool:
    """Ctrl-C, the end of the run's time, or one of pytest's outcomes."""
    return isinstance(error, KeyboardInterrupt | OutOfTime) or hasattr(error, "pytrace")


def is_slip(error: BaseException) -> bool:
    """Whether a line of kvcheck's met a value that it was not written for."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, _SLIPS) and bool(frames) and frames[-1].filename.startswith(_PACKAGE)


def described(error: BaseException) -> tuple[str, str]:
    """Its one line, and its traceback from the first frame outside kvcheck on, if there is such a frame."""
    trace = traceback.TracebackException.from_exception(error)
    own = [frame.filename.startswith(_PACKAGE) or frame.filename == contextlib.__file__ for frame in trace.stack]
    del trace.stack[: own.index(False) if False in own else 0]
    is_bare = isinstance(error, AssertionError) and not error.args and trace.stack
    return f"{type(error).__name__}: {trace.stack[-1].line if is_bare else trace}", "".join(trace.format())


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    """What is raised outside the calls of a session is no finding, and no pass either."""
    try:
        yield
    except (UsageError, EngineError, OSError, GeneratorExit):
        raise
    except MemoryError as error:
        raise UsageError(f"kvcheck ran out of memory; try a smaller model or fewer --jobs. {error}".strip()) from None
    except BaseException as error:
        if is_for_the_caller(error):
            raise
        line, trace = described(error)
        raise UsageError(f"the run cannot go on after {line}\n{trace}".rstrip()) from None


def summary(error: Exception) -> str:
    """Its type, and the start of its first line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"
