"""The case of a reproducer's control: as near to a finding's as can be, but without the trigger."""

from collections.abc import Iterator
from dataclasses import replace

from kvcheck.cases.case import Case, spliced
from kvcheck.cases.outcome import Outcome
from kvcheck.errors import UsageError
from kvcheck.findings.finding import Finding
from kvcheck.levels import level_of
from kvcheck.search.shrinking import is_valid
from kvcheck.workers.pool import Pool

_MOST_REMOVALS = 8


def without_the_trigger(finding: Finding, pool: Pool) -> tuple[Case, Outcome] | None:
    """A case that passes. Its outcome has the finding's failure, so that its program asserts the same."""
    failure = replace(finding.failure, oracle={})
    for case in _neighbours(finding, pool):
        if not case.ops or case == finding.case or not is_valid(case, finding.case, ()):
            continue
        try:
            outcome = _before_the_probes(case, pool.run(case))
        except UsageError:  # the target takes no such model
            continue
        if not outcome.failure and not outcome.unsupported:
            ids = [each.id for each in outcome.served]
            if failure.request and failure.request not in ids:
                failure = replace(failure, request=ids[0])
            return case, replace(outcome, failure=failure.kind.for_control(failure, outcome))
    return None


def _before_the_probes(case: Case, outcome: Outcome) -> Outcome:
    """Where the trigger is a request that every case ends with, the steps up to that one."""
    own = [each for each in outcome.served if any(getattr(op, "id", None) == each.id for op in case.ops)]
    ends = [each.ended_at for each in own if each.ended_at is not None]
    if not outcome.failure or not own or len(ends) < len(own) or max(ends) + 1 >= len(outcome.steps):
        return outcome
    if outcome.failure.request in [each.id for each in own]:
        return outcome
    return replace(outcome, steps=outcome.steps[: max(ends) + 1], served=tuple(own), failure=None)


def _neighbours(finding: Finding, pool: Pool) -> Iterator[Case]:
    case = finding.case
    if finding.cure:
        yield level_of(pool.target).with_settings(pool.target, case, finding.cure)
    yield finding.pattern.avoided(case)
    yield from (spliced(case, i, i + 1) for i in range(min(len(case.ops), _MOST_REMOVALS)))
    usual = replace(case, context=type(case.context)())
    yield usual
    simplest = replace(usual, ops=(level_of(pool.target).simplest,))
    yield simplest
    yield replace(simplest, arch="llama", model={})
