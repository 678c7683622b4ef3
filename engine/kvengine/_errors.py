"""Every error that the engine raises on purpose."""

import difflib
import operator
from collections.abc import Iterable
from typing import Any


class EngineError(Exception):
    """The base of all engine errors."""


class ModelError(EngineError, ValueError):
    """An architecture, a hyperparameter or a model file cannot be used."""


class OptionError(EngineError, ValueError):
    """A context cannot be made with these options."""


class BackendError(EngineError):
    """A backend is missing, lacks the room, or was used against its rules."""


class Refused(EngineError):
    """A decode or a memory operation was refused, and changed nothing."""


class InvalidArgument(Refused, ValueError):
    """A token, a position or a sequence id is not valid."""


class MemoryFull(Refused):
    """The cache has no room for the operation."""


class HistoryLost(Refused):
    """The operation needs keys that were evicted, or a recurrent state that is no longer kept."""


class BadState(Refused, ValueError):
    """A saved state is damaged, or comes from another model or kind of cache."""


class Aborted(EngineError):
    """A decode was stopped midway. The tokens that it had computed stay, as `seq_pos_max` tells."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among `choices`."""
    known = sorted(choices)
    near = difflib.get_close_matches(str(name).lower(), known, n=3)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return f"unknown {kind} {name!r}.{hint} The choices are: {', '.join(known)}"


def whole_number(value: Any, what: str, limit: int | None = None) -> int:
    """`value` as an int; with a limit, one from 0 up to it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"a {what} must be a whole number, not {value!r}") from None
    if limit is not None and not 0 <= number < limit:
        raise InvalidArgument(f"{what} {number} is out of range: it must be from 0 to {limit - 1}")
    return number
