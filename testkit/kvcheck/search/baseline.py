"""Telling a new fault from an old one, by running its case on another build of the same engine."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Cause, Failure, Outcome, Status
from kvcheck.checks.hits import can_lose_a_hit, with_lost_hits
from kvcheck.checks.support import LOST_SUPPORT
from kvcheck.errors import UsageError
from kvcheck.findings.catalogue import catalogue_of
from kvcheck.findings.finding import Finding, Standing
from kvcheck.findings.patterns import are_silent, stable_words
from kvcheck.protocols.declarations import AnyTarget
from kvcheck.protocols.setup import suited
from kvcheck.registry.choice import TargetChoice
from kvcheck.search.carrying import carried_cases
from kvcheck.workers.pool import Pool
from kvengine import EngineError

_FAR_LARGER = 10
"""A fault that both builds have gives errors within this factor of each other."""
_LEAST_RUNS, _MOST_RUNS = 20, 60
"""On each build, of a case that races."""
_CLEARLY, _PERHAPS = 0.005, 0.3
"""Between these chances that the two builds' rates are the same, it is run more often."""


@contextlib.contextmanager
def baseline_pool(target: AnyTarget | TargetChoice | None, timeout: float) -> Iterator[Pool | None]:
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
        self.lost_calls: Collection[str] = ()
        """Those that it has, and the new build has not."""
        self._latest: deque[tuple[Case, Outcome]] = deque(maxlen=4)

    def run(self, case: Case, *, stepwise: bool = False) -> Outcome:
        """Without the options that the baseline does not have. A control stands for a fault of the new build."""
        target = self.pool.target
        try:
            suited(case, target).build_model()  # the baseline may never have heard of the architecture
            return self.pool.run(replace(self.pool.within_reach(case), control=None), explain=stepwise)
        except EngineError as error:
            return Outcome(unsupported=str(error).partition(". ")[0])
        except UsageError as error:
            raise UsageError(f"in {target.name} {self.pool.version}: {error}") from None

    def beside(self, case: Case, outcome: Outcome, *, again: bool = False) -> Outcome:
        """How the baseline ends the case, as far as the new build came with it.

        Logits are judged in bulk, so a crash of the baseline alone may hide the same fault at an earlier step.
        """
        for earlier, other in () if again else self._latest:
            if earlier is case:
                return other
        needed = replace(case, ops=case.ops[: len(outcome.steps)]) if outcome.failure and outcome.steps else case
        other = self.run(needed)
        if _is_fatal(other) and not _is_fatal(outcome) and (stepwise := self.run(needed, stepwise=True)).failure:
            other = stepwise
        self._latest.appendleft((case, other))
        return other

    def with_losses(self, case: Case, outcome: Outcome) -> Outcome:
        """What the new build cannot run is a failure, if the baseline passes it. So is a hit that it has lost."""
        if not outcome.failure and can_lose_a_hit(outcome):
            outcome = with_lost_hits(outcome, self.beside(case, outcome))
        unsent = [
            i
            for i, step in enumerate(outcome.steps)
            if step.status is Status.NOT_SENT and step.op.name in self.lost_calls
        ]
        if outcome.failure or outcome.instead or not (unsent or (outcome.unsupported and not outcome.steps)):
            return outcome
        other = self.beside(case, outcome)
        if other.failure or other.unsupported or self.pool.within_reach(case) != case:
            return outcome
        if outcome.unsupported:
            return Outcome(failure=Failure(LOST_SUPPORT, outcome.unsupported))
        step = outcome.steps[unsent[0]]
        if other.steps[unsent[0]].status is not Status.ACCEPTED:
            return outcome
        steps = (*outcome.steps[: unsent[0]], replace(step, status=Status.FAILED))
        return Outcome(steps, Failure(LOST_SUPPORT, step.note))

    def sharpened(self, case: Case, outcome: Outcome, run: Callable[[Case], Outcome]) -> tuple[Case, Outcome]:
        """Without the excuses that the baseline takes away: other arithmetic, and a far smaller fault of its own."""
        if outcome.other_arithmetic is not None:
            other = self.beside(case, outcome)
            if other.other_arithmetic is None and not other.failure and other.tally.n_decodes:
                case = replace(case, exact=True)
                outcome = run(case)
        eased, result = case, outcome
        while result.failure and result.failure.ratio:
            old = self.beside(eased, result).failure
            if old is None and self.standing(eased, result) is Standing.NEW:
                return eased, result
            if old is None or not old.ratio or _FAR_LARGER * (old.error or 0) > 1:
                break
            eased = replace(eased, leniency=eased.leniency * old.ratio * _FAR_LARGER)
            result = run(eased)
        return case, outcome

    def standing(self, case: Case, outcome: Outcome) -> Standing:
        """Of a failure. It is unclear if the baseline does not get as far as the failing step."""
        assert outcome.failure is not None
        other = self.beside(case, outcome)
        if other.failure and len(other.steps) <= len(outcome.steps):
            return (
                Standing.OLD if len(other.steps) == len(outcome.steps) and _alike(outcome, other) else Standing.UNCLEAR
            )
        return Standing.UNCLEAR if other.unsupported or _nearly_fails(outcome, other) else Standing.NEW

    def settled(self, finding: Finding, pool: Pool, run: Callable[[Case], Outcome]) -> Finding:
        """With its standing, once it is shrunk and has been replayed. `run` runs a case on the new build's `pool`."""
        case, outcome = finding.case, finding.outcome
        other = self.beside(case, outcome)
        lacking = case.context.changed().keys() - self.pool.within_reach(case).context.changed().keys()
        if lacking and not other.failure:  # it has passed another case than this
            if self._has_the_catalogued(finding):
                return replace(finding, standing=Standing.OLD)
            return replace(finding, in_baseline=Outcome(unsupported=f"it has no option {min(lacking)}"))
        if other.unsupported and not other.steps:
            if arch := self._inherited_from(finding, pool):
                return replace(finding, standing=Standing.OLD, carried_to=arch)
        elif (finding := self._by_rates(finding, run)).standing is not Standing.NEW:
            return finding
        other = self.beside(case, outcome)
        other = replace(other, steps=(), unsupported=other.unsupported or _step_left_out(outcome, other))
        return replace(finding, standing=Standing.NEW, in_baseline=other)

    def _by_rates(self, finding: Finding, run: Callable[[Case], Outcome]) -> Finding:
        """A fault that races is new if it has become clearly more frequent."""
        case, outcome, (n_new, n_runs) = finding.case, finding.outcome, finding.replays

        def fails_alike() -> bool:
            other = self.beside(case, outcome, again=True)
            return _nearly_fails(outcome, other) or bool(other.failure and (finding.flaky or _alike(outcome, other)))

        n_old = sum(fails_alike() for _ in range(n_runs))
        if not finding.flaky and n_old in (0, n_runs):
            return replace(finding, standing=Standing.OLD if n_old else Standing.NEW)
        while n_runs < _MOST_RUNS and (n_runs < _LEAST_RUNS or _CLEARLY < _by_chance(n_new, n_old, n_runs) < _PERHAPS):
            n_new += run(case).failure is not None
            n_old += fails_alike()
            n_runs += 1
        standing = Standing.OLD if n_old else Standing.UNCLEAR
        is_new = _by_chance(n_new, n_old, n_runs) <= _CLEARLY
        return replace(finding, standing=Standing.NEW if is_new else standing, rates=(n_new, n_old, n_runs))

    def _has_the_catalogued(self, finding: Finding) -> bool:
        faults = (each for each in catalogue_of(self.pool.target) if each.citation == finding.catalogued)
        return any(fault.explains(fault.case, self.run(fault.case), self.run) for fault in faults)

    def _inherited_from(self, finding: Finding, pool: Pool) -> str | None:
        """An architecture that both builds have, and on which both fail the finding's steps in the same way."""
        for carried in carried_cases(finding.case, pool.target):
            ours = pool.run(carried)
            theirs = self.run(carried, stepwise=True) if ours.failure else ours
            if _same_fault(finding.outcome, theirs) and _alike(ours, theirs):
                return carried.arch
        return None


def _by_chance(n_new: int, n_old: int, n_runs: int) -> float:
    """How often, at one rate, the new build would have at least so many of all the failures: Fisher's exact test."""
    n_failures = n_new + n_old
    ways = (math.comb(n_runs, n) * math.comb(n_runs, n_failures - n) for n in range(n_new, n_failures + 1))
    return sum(ways) / math.comb(2 * n_runs, n_failures)


def _same_fault(one: Outcome, other: Outcome) -> bool:
    """On two models. A cause counts only where both have one."""
    if not (one.failure and other.failure and _alike(one, other)):
        return False
    causes = {one.failure.cause, other.failure.cause} - {None, Cause.UNEXPLAINED}
    return len(causes) < 2 and stable_words(one.failure) == stable_words(other.failure)


def _is_fatal(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.kind.is_fatal


def _alike(one: Outcome, other: Outcome) -> bool:
    """One fault can show as either silent kind, but then at the same step."""
    kinds = {each.failure.kind for each in (one, other) if each.failure}
    return len(kinds) == 1 or (are_silent(kinds) and len(one.steps) == len(other.steps))


def _nearly_fails(outcome: Outcome, other: Outcome) -> bool:
    """A small fault that both builds have can fall on either side of the tolerance."""
    ratio = outcome.failure.ratio if outcome.failure else 0
    return not other.failure and other.tally.ratio > ratio / 2 > 0


def _step_left_out(outcome: Outcome, other: Outcome) -> str | None:
    """A baseline that did not carry out a step has not passed the case."""
    for number, (new, old) in enumerate(zip(outcome.steps, other.steps, strict=False), 1):
        if old.status is not new.status and old.status is Status.NOT_SENT:
            return old.note
        if old.status is Status.REFUSED and new.status is Status.ACCEPTED:
            return f"it refuses step {number}"
    return None
