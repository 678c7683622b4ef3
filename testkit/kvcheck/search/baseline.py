"""Telling a new fault from an old one, by running its case on another build of the same engine."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Kind, Outcome, Status
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.patterns import SILENT
from kvcheck.levels import level_of
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target
from kvcheck.targets.serving.protocol import ServingTarget
from kvcheck.targets.setup import suited
from kvcheck.workers.pool import Pool
from kvengine import EngineError

_FLAKY_RUNS = 20
_FLAKY_FAILURES = 4
"""A flaky fault is new if it comes in this many of those runs, and in none of as many on the baseline."""


@contextlib.contextmanager
def baseline_pool(target: Target | ServingTarget | TargetChoice | None, timeout: float) -> Iterator[Pool | None]:
    """It raises at once if the baseline cannot be loaded, which would else make every fault look new."""
    with contextlib.ExitStack() as stack:
        pool = None
        if target is not None:
            try:
                pool = stack.enter_context(Pool(target, timeout=timeout, isolate=isinstance(target, TargetChoice)))
                _ = pool.version
            except UsageError as error:
                raise UsageError(f"the baseline: {error}") from None
        yield pool


class Baseline:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._last: tuple[Case, Outcome] | None = None

    def run(self, case: Case, *, stepwise: bool = False) -> Outcome:
        """Without the options that the baseline does not have."""
        target, options = self.pool.target, type(case.context)
        try:
            (plain := suited(replace(case, context=options()), target)).build_model()
            names = level_of(target).options_of(target, plain)
            kept = {name: value for name, value in case.context.changed().items() if name in names}
            return self.pool.run(replace(case, context=options(**kept)), explain=stepwise)
        except EngineError as error:
            return Outcome(unsupported=str(error))
        except UsageError as error:
            raise UsageError(f"in {target.name} {self.pool.version}: {error}") from None

    def _beside(self, case: Case, outcome: Outcome, *, again: bool = False) -> Outcome:
        """Logits are judged in bulk, so a crash of the baseline alone may hide the same fault at an earlier step."""
        if again or self._last is None or self._last[0] is not case:
            other = self.run(case)
            if _is_fatal(other) and not _is_fatal(outcome) and (stepwise := self.run(case, stepwise=True)).failure:
                other = stepwise
            self._last = case, other
        return self._last[1]

    def standing(self, case: Case, outcome: Outcome) -> Standing:
        """Of a failure. It is unclear if the baseline does not get as far as the failing step."""
        assert outcome.failure is not None
        other = self._beside(case, outcome)
        if other.failure and len(other.steps) <= len(outcome.steps):
            return (
                Standing.OLD if len(other.steps) == len(outcome.steps) and _alike(outcome, other) else Standing.UNCLEAR
            )
        return Standing.UNCLEAR if other.unsupported or _nearly_fails(outcome, other) else Standing.NEW

    def settled(self, finding: Finding, run: Callable[[Case], Outcome]) -> Finding:
        """With its standing, once it is shrunk and has been replayed. `run` runs a case on the build under test."""
        case, outcome, flaky = finding.case, finding.outcome, finding.flaky
        for _ in range(_FLAKY_RUNS if flaky else finding.replays[1]):
            other = self._beside(case, outcome, again=True)
            if _nearly_fails(outcome, other) or (other.failure and (flaky or _alike(outcome, other))):
                return replace(finding, standing=Standing.OLD)
        if flaky and sum(run(case).failure is not None for _ in range(_FLAKY_RUNS)) < _FLAKY_FAILURES:
            return replace(finding, standing=Standing.UNCLEAR)
        other = self._beside(case, outcome)
        other = replace(other, steps=(), unsupported=other.unsupported or _step_left_out(outcome, other))
        return replace(finding, standing=Standing.NEW, in_baseline=other)


def _is_fatal(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.kind in (Kind.CRASH, Kind.HANG)


def _alike(one: Outcome, other: Outcome) -> bool:
    """One fault can show as either silent kind, but then at the same step."""
    kinds = {each.failure.kind for each in (one, other) if each.failure}
    return len(kinds) == 1 or (kinds <= SILENT and len(one.steps) == len(other.steps))


def _nearly_fails(outcome: Outcome, other: Outcome) -> bool:
    """A small fault that both builds have can fall on either side of the tolerance."""
    error = outcome.failure.error if outcome.failure else None
    return not other.failure and error is not None and other.tally.error > error / 2


def _step_left_out(outcome: Outcome, other: Outcome) -> str | None:
    """A baseline that did not carry out a step has not passed the case."""
    for number, (new, old) in enumerate(zip(outcome.steps, other.steps, strict=False), 1):
        if old.status is not new.status and old.status is Status.NOT_SENT:
            return old.note
        if old.status is Status.REFUSED and new.status is Status.ACCEPTED:
            return f"it refuses step {number}"
    return None
