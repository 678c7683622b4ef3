"""Checking one operation at a time, for a test that chooses them itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from kvcheck.cases.case import Case
from kvcheck.cases.files import format_case
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Failure, Kind, Step, Tally
from kvcheck.checking.guard import Failed
from kvcheck.checking.memory import MemoryCheck
from kvcheck.errors import UsageError
from kvcheck.oracle.history import History
from kvcheck.targets.choice import as_target
from kvcheck.targets.protocol import Capabilities, Target
from kvcheck.targets.setup import blank_case


class StepFailed(AssertionError):
    """Holds the `failure`, and the `case` that led to it."""

    def __init__(self, failure: Failure, case: Case) -> None:
        self.failure, self.case = failure, case
        lines = (f"{failure.kind}: {failure.message}", failure.explanation, failure.details)
        super().__init__("\n".join((*filter(None, lines), "Save this for `kvcheck replay`:", format_case(case))))


class Checker:
    """A session of the target, in this process. Leaving its `with` block probes every live sequence, and closes it."""

    def __init__(
        self, target: Target | str, arch: str, *, strict: bool = False, self_replay: bool = False, **settings: Any
    ) -> None:
        """Further keywords are hyperparameters and context options."""
        made = as_target(target)
        self._blank = replace(blank_case(made, arch, settings), strict=strict, self_replay=self_replay)
        self._check = MemoryCheck(made, self._blank, explain=True)
        self._failed = False
        with self._reported():
            self._check.open()

    @property
    def case(self) -> Case:
        """The steps so far."""
        return replace(self._blank, ops=tuple(step.op for step in self._check.steps if not step.probe))

    @property
    def history(self) -> History:
        """What the memory should hold now."""
        return self._check.history

    @property
    def session(self) -> Any:
        """The target's own, to look at. A change that does not go through `step` looks like a fault."""
        return self._check.session

    @property
    def capabilities(self) -> Capabilities:
        return self._check.capabilities

    @property
    def tally(self) -> Tally:
        return self._check.tally

    def step(self, op: Operation) -> Step:
        """Send and judge an operation. The step says whether it was accepted, refused or not sent."""
        __tracebackhide__ = True
        with self._reported():
            self._check.step(op)
        return self._check.steps[-1]

    def close(self, *, probe: bool = True) -> None:
        with self._reported(), contextlib.closing(self._check):
            if probe and not self._failed:
                self._check.probe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *details: object) -> None:
        self.close(probe=raised is None)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except Failed as failed:
            self._failed = True
            if failed.failure.kind is Kind.WRONG_LOGITS and self._check.other_arithmetic() is not None:
                raise UsageError("the target's arithmetic differs from the oracle's; pass self_replay=True") from None
            raise StepFailed(failed.failure, self.case) from None
