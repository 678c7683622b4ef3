"""Calling a target, so that whatever it does is put down to the right party."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Step
from kvcheck.checks.blocks import breached
from kvcheck.checks.check import Failed
from kvcheck.checks.returns import raised
from kvcheck.errors import UsageError, described, is_for_the_caller
from kvcheck.protocols.client import Breach, Denied


class Aside(NamedTuple):
    """Work for which the step is not to blame: the target runs this other case or, without one, kvcheck computes."""

    case: Case | None


Watcher = Callable[[Step | Aside | None], None]
"""Told of each step before it is sent, as failed, and again once it has been judged. None ends the latest aside."""


def unwatched(event: object) -> None:
    pass


@contextlib.contextmanager
def aside(watch: Watcher, case: Case | None = None) -> Iterator[None]:
    watch(Aside(case))
    try:
        yield
    finally:
        watch(None)


@contextlib.contextmanager
def guarded(*allowed: type[Exception]) -> Iterator[None]:
    """What the target raises is a failure, unless it is `allowed` or comes of the set-up."""
    passing: tuple[type[Exception], ...] = (*allowed, Failed, UsageError, MemoryError)
    try:
        yield
    except passing:
        raise
    except ImportError as error:
        raise UsageError(f"the target cannot be imported: {described(error)[0]}") from None
    except Denied as denial:
        raise UsageError(str(denial)) from None
    except Breach as breach:
        raise breached(breach) from None
    except BaseException as error:
        if is_for_the_caller(error):
            raise
        raise raised(error) from None
