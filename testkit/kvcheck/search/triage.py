"""Deciding whether a failure is known, found already or new, and making a finding of a new one."""

import functools
from collections.abc import Collection
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Cause, Kind, Outcome
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import SILENT, Pattern, labels
from kvcheck.levels import level_of
from kvcheck.search.results import Result
from kvcheck.search.shrinking import shrink
from kvcheck.workers.pool import Pool

N_REPLAYS = 5
_MOST_DETOURS = 3
_AUDITED = {3**n for n in range(20)}
"""The first, third, ninth... case that meets a pattern is shrunk and explained, to see that it has the same cause."""


class Triage:
    """It keeps its findings, and its counts of the known ones, in the result."""

    def __init__(self, pool: Pool, result: Result, fixed: Collection[str], *, rates_apply: bool) -> None:
        """Settings in `fixed` are not shrunk away."""
        self._pool, self._result, self._rates_apply = pool, result, rates_apply
        self._level = level_of(pool.target)
        self._shrink = functools.partial(shrink, run=pool.run, fixed=fixed, level=self._level)

    def follow_up(self, case: Case, outcome: Outcome, *, as_it_is: bool = False) -> Outcome:
        """Steer a failing case round what is known and found so far, and return the outcome of what is left of it."""
        met: set[int] = set()
        n_detours = 0
        while outcome.failure:
            n_ops = self._result.tally.n_ops + outcome.tally.n_ops
            if (match := self._match(case, outcome)) is None:
                self._add(case, outcome, n_ops, shrink=not as_it_is)
                break
            audited = id(match.pattern) not in met and self._count(match) in _AUDITED
            met.add(id(match.pattern))
            if audited and match.pattern.causes and outcome.failure.kind is Kind.WRONG_LOGITS:
                self._audit(match.pattern, case, outcome, n_ops)
            if (avoided := match.pattern.avoided(case)).ops == case.ops and n_detours < _MOST_DETOURS:
                avoided, n_detours = self._level.detour(case, outcome), n_detours + 1
            if avoided.ops == case.ops:
                self._result.n_excused += isinstance(match, Known)
                break
            case, outcome, as_it_is = avoided, self._pool.run(avoided), False
        return outcome

    def _match(self, case: Case, outcome: Outcome) -> Known | Finding | None:
        result = self._result
        seen: list[Known | Finding] = [
            *(each for each in result.known if each not in result.too_common),
            *result.findings,
        ]
        fitting = [each for each in seen if each.pattern.fits(case, outcome)]
        return max(
            fitting, key=lambda each: (each.pattern.avoided(case).ops != case.ops, len(each.pattern.ops)), default=None
        )

    def _count(self, match: Known | Finding) -> int:
        result = self._result
        if isinstance(match, Finding):
            result.findings[result.findings.index(match)] = replace(match, n_cases=match.n_cases + 1)
            return match.n_cases + 1
        result.known[match] += 1
        if self._rates_apply and match.is_too_common(result.known[match], result.n_cases + 1):
            result.too_common.append(match)
        return result.known[match]

    def _audit(self, pattern: Pattern, case: Case, outcome: Outcome, n_ops: int) -> None:
        if self._level.is_slow:
            failure = self._pool.explained(case, outcome).failure
            if failure and failure.cause in pattern.causes - {Cause.UNEXPLAINED}:
                return
        case, outcome = self._shrink(case, outcome, wanted=pattern.fits)
        if self._match(case, outcome := self._pool.explained(case, outcome)) is None:
            self._add(case, outcome, n_ops, shrink=False)

    def _add(self, case: Case, outcome: Outcome, n_ops: int, *, shrink: bool) -> None:
        assert outcome.failure is not None
        findings, run = self._result.findings, self._pool.run
        try:
            if shrink and not outcome.failure.flaky:
                case, outcome = self._shrink(case, outcome, wanted=lambda *failing: self._match(*failing) is None)
            outcome = self._pool.explained(case, outcome)
            new = Finding(case, outcome, Pattern.of(case, outcome, run), n_ops, (*self._level.pictures(case, outcome),))
            for i, old in enumerate(findings):
                if self._explains(old, new):
                    findings[i] = _merged(old, new)
                    return
            n = 1 if new.failure.kind is Kind.HANG else N_REPLAYS  # each hang takes a whole time-out
            new = replace(new, replays=(sum(run(case).failure is not None for _ in range(n)), n))
            special = [old for old in findings if self._explains(new, old)]
            findings[:] = [*(old for old in findings if old not in special), functools.reduce(_merged, special, new)]
        except BaseException:  # the run is ending: keep the failure as it stands
            assert outcome.failure is not None
            findings.append(Finding(case, outcome, Pattern(frozenset({outcome.failure.kind}), labels(case)), n_ops))
            raise

    def _explains(self, general: Finding, special: Finding) -> bool:
        """Whether one is the other with extra steps."""
        kinds = general.pattern.kinds | special.pattern.kinds
        avoided = general.pattern.avoided(special.case)
        return (
            (len(kinds) == 1 or kinds <= SILENT)
            and general.pattern.ops[-1:] == special.pattern.ops[-1:]
            and (general.pattern.message, general.pattern.flaky) == (special.pattern.message, special.pattern.flaky)
            and general.pattern.occurs_in(special.case)
            and (not self._pool.run(avoided).failure if avoided.ops != special.case.ops else _is_bare(special))
        )


def _is_bare(finding: Finding) -> bool:
    return not finding.pattern.ops and not finding.pattern.batching


def _merged(finding: Finding, other: Finding) -> Finding:
    return replace(
        finding,
        pattern=finding.pattern.widened(other.pattern),
        n_ops_before=min(finding.n_ops_before, other.n_ops_before),
        n_cases=finding.n_cases + other.n_cases,
    )
