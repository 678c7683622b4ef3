"""Checking one operation at a time, for a test that chooses them itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from kvcheck.cases.case import Case
from kvcheck.cases.files import format_case
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Failure, Step, Tally
from kvcheck.checks.check import Failed
from kvcheck.errors import UsageError
from kvcheck.oracle.history import History
from kvcheck.protocols.memory import Capabilities, Target
from kvcheck.protocols.setup import blank_case
from kvcheck.registry.choice import as_target
from kvcheck.running.calibration import other_arithmetic
from kvcheck.running.guard import unwatched
from kvcheck.running.memory import MemoryTrial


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
        self._trial = MemoryTrial(made, self._blank, explain=True, watch=unwatched)
        self._failed = False
        with self._reported():
            self._trial.open()

    @property
    def case(self) -> Case:
        """The steps so far."""
        return replace(self._blank, ops=tuple(step.op for step in self._trial.steps if not step.probe))

    @property
    def history(self) -> History:
        """What the memory should hold now."""
        return self._trial.history

    @property
    def session(self) -> Any:
        """The target's own, to look at. A change that does not go through `step` looks like a fault."""
        return self._trial.session

    @property
    def capabilities(self) -> Capabilities:
        return self._trial.capabilities

    @property
    def tally(self) -> Tally:
        return self._trial.tally

    def step(self, op: Operation) -> Step:
        """Send and judge an operation. The step says whether it was accepted, refused or not sent."""
        __tracebackhide__ = True
        with self._reported():
            self._trial.step(op)
        return self._trial.steps[-1]

    def close(self, *, probe: bool = True) -> None:
        with self._reported(), contextlib.closing(self._trial):
            if probe and not self._failed:
                self._trial.probe()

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
            if other_arithmetic(self._trial, failed.failure) is not None:
                raise UsageError("the target's arithmetic differs from the oracle's; pass self_replay=True") from None
            raise StepFailed(failed.failure, self.case) from None
