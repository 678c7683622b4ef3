"""Taking the outcomes of cases into one result, whichever stage they come from."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.cases.requests import may_race
from kvcheck.checks.hits import with_lost_hits
from kvcheck.checks.returns import HANG
from kvcheck.findings.known import Known, runs_on
from kvcheck.levels import level_of
from kvcheck.protocols.setup import suited
from kvcheck.search.baseline import Baseline
from kvcheck.search.options import Stage
from kvcheck.search.results import Result
from kvcheck.search.triage import N_REPLAYS, Triage
from kvcheck.workers.pool import Pool

_CASES_FOR_FIXES = 12
"""After so many drawn cases, the baseline is asked only about failures. So the oracle computes most cases once."""


class Intake:
    def __init__(
        self,
        pool: Pool,
        result: Result,
        fixed: Collection[str],
        known: Sequence[Known],
        *,
        rates_apply: bool = False,
        baseline: Pool | None = None,
        peers: Sequence[Result] = (),
    ) -> None:
        """Settings in `fixed` are not shrunk away. `peers` are the results for the run's other architectures."""
        self.pool, self.result, self._known = pool, result, known
        self.baseline = Baseline(baseline) if baseline else None
        self.triage = Triage(pool, result, fixed, rates_apply=rates_apply, baseline=self.baseline, peers=peers)
        # What is fixed is what would be new, if the two builds changed places.
        mirror = Result(result.arch, oracle=result.oracle, findings=result.fixed, name=result.name)
        self._fixes = baseline and Triage(baseline, mirror, fixed, baseline=Baseline(pool), peers=peers)

    def confirm_known(self) -> None:
        """An entry whose own case passes excuses nothing."""
        result, passing = self.result, [entry for entry in self._known if entry.case and self._passes(entry.case)]
        result.known = Counter({entry: result.known[entry] for entry in self._known if entry not in passing})
        # What a device lacks, the CPU may still have.
        result.gone = [entry for entry in passing if entry.backends or runs_on(self.pool.target, ["cpu"])]

    def _passes(self, case: Case) -> bool:
        """One pass of requests that race may be luck."""
        outcomes = (self.pool.run_once(case, attempt) for attempt in range(N_REPLAYS if may_race(case.ops) else 1))
        return not any(each.failure or each.unsupported for each in outcomes)

    def take(self, case: Case, outcome: Outcome, stage: Stage, *, as_it_is: bool = False) -> Outcome:
        """Returns the outcome of what is left of the case, once it has been steered round listed faults."""
        result, self.triage.stage = self.result, stage
        if outcome.failure and outcome.failure.kind is HANG:  # it counts only if it comes again
            outcome = self.pool.run(case)
            result.n_stalls += not (outcome.failure and outcome.failure.kind is HANG)
        if outcome.instead:  # the fault, if it comes again, is that other case's
            self.triage.follow_up(outcome.instead, self.pool.run(outcome.instead))
        self._note_what_was_tried(case, outcome)
        case, outcome = self.triage.follow_up(case, outcome, as_it_is=as_it_is)
        if stage is Stage.DRAWN and result.n_drawn < _CASES_FOR_FIXES:
            self.look_for_a_fix(case, outcome, as_it_is=as_it_is)
        result.n_drawn += stage is Stage.DRAWN
        self._count(outcome)
        return outcome

    def count_up_to_its_failure(self, case: Case, outcome: Outcome) -> None:
        """For a case whose failure is taken by way of a smaller one."""
        self._note_what_was_tried(case, outcome)
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        result = self.result
        result.n_cases += 1
        result.checks += outcome.checks
        result.tally += replace(outcome.tally, error=0, tolerance=0) if outcome.failure else outcome.tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += outcome.counts.get(state, 1)
        if outcome.cache_on:
            result.cache_on[" and ".join(outcome.cache_on)] += 1
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1
            result.n_unopened += not outcome.steps and not outcome.instead
        elif outcome.other_arithmetic is not None:
            result.other_arithmetic[outcome.other_arithmetic] += 1

    def look_for_a_fix(self, case: Case, outcome: Outcome, *, as_it_is: bool) -> None:
        if self.baseline and self._fixes and not outcome.failure:
            other = with_lost_hits(self.baseline.beside(case, outcome), outcome)
            if other.failure and not outcome.unsupported:
                self._fixes.note_fix(suited(case, self.baseline.pool.target), other, as_it_is=as_it_is)

    def _note_what_was_tried(self, case: Case, outcome: Outcome) -> None:
        result, target = self.result, self.pool.target
        if outcome.sent:
            options = level_of(target).options_of(target, case).items()
            done = [step for step in outcome.sent if step.status is not Status.FAILED or outcome.failure]
            result.abandoned += Counter(step.op.name for step in outcome.sent[len(done) :])
            tried = {*(step.op.name for step in done), *itertools.starmap(setting, options)}
            result.untried = [each for each in result.untried if each not in tried]


def setting(name: str, value: object) -> str:
    """As a result lists one that is untried."""
    return f"{name}={value}".lower()
