"""The search: draw cases, run them, and shrink each new kind of failure."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Tally
from kvcheck.findings.finding import Finding
from kvcheck.findings.known import Known
from kvcheck.findings.patterns import SILENT, Pattern, labels
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.oracle.choice import OracleKind, exact_model
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Result
from kvcheck.search.shrinking import shrink
from kvcheck.targets.setup import suited
from kvcheck.workers.messages import DrawAndRun
from kvcheck.workers.pool import Pool


class Search:
    def __init__(self, pool: Pool, recipe: Recipe, options: SearchOptions, known: Sequence[Known] = ()) -> None:
        """Raises at once if the architecture or a fixed value is not valid."""
        self._pool, self._recipe, self._level = pool, recipe, level_of(pool.target)
        self._options = options.for_target(pool.target)
        survey = self._level.survey(pool.target, recipe)
        model, reached = survey.blank.build_model(), dict.fromkeys(survey.states, 0)
        exact = exact_model(dataclasses.replace(survey.blank, self_replay=recipe.self_replay))
        oracle = OracleKind.EXACT if exact else OracleKind.SELF_REPLAY
        self.result = Result(model.arch, model.memory_spec.kind, oracle, reached, survey.quirks)
        self._fixed = {*survey.blank.model, *recipe.fixed}
        self._known = [entry for entry in known if entry.is_for(pool.target, model.arch)]

    def steps(self) -> Iterator[None]:
        """Runs one case at each step."""
        options = self._options
        share = itertools.islice(itertools.count(), options.shard[0] - 1, options.limit, options.shard[1])
        self._confirm_known()
        for case, outcome in self._pool.run_all(DrawAndRun(self._recipe, options.seed, index) for index in share):
            self._count(self._follow_up(case, outcome) if outcome.failure else outcome)
            yield
            if len(self.result.findings) >= options.max_findings:
                return

    def replay(self, case: Case) -> Outcome:
        """Run one case. A failure that is not known becomes a finding as it is, without shrinking."""
        self._confirm_known()
        case, outcome, is_new = self._settle(suited(case, self._pool.target), self._pool.run(case))
        if is_new:
            self.result.findings.append(self._finding(case, outcome, 0))
        self._count(outcome)
        return outcome

    def measure_bluntness(self) -> None:
        self.result.blunt = self._level.hidden_faults(self._pool.target, self.result.arch, self._recipe.fixed)

    def _confirm_known(self) -> None:
        for entry in self._known:
            outcome = entry.case and self._pool.run_once(entry.case)
            if outcome and not outcome.failure and not outcome.unsupported:
                self.result.gone.append(entry)
            else:
                self.result.known[entry] = 0

    def _follow_up(self, case: Case, failed: Outcome) -> Outcome:
        case, outcome, is_new = self._settle(case, failed)
        if is_new:
            self._record(case, outcome, self.result.tally.n_ops + outcome.tally.n_ops)
        return outcome

    def _settle(self, case: Case, outcome: Outcome) -> tuple[Case, Outcome, bool]:
        """Steer a failing case round what is known and found so far. The flag says that it fails in a new way."""
        seen: list[Known | Finding] = [*self.result.known, *self.result.findings]
        while outcome.failure:
            sent = dataclasses.replace(case, ops=case.ops[: len(outcome.steps)])  # later steps cannot be the cause
            fitting = [each for each in seen if each.pattern.fits(sent, outcome.failure)]
            if not fitting:
                return case, outcome, True
            best = max(fitting, key=lambda each: (each.pattern.avoided(case).ops != case.ops, len(each.pattern.ops)))
            if isinstance(best, Known):
                self.result.known[best] += 1
            if (avoided := best.pattern.avoided(case)).ops == case.ops:
                break
            case, outcome = avoided, self._pool.run(avoided)
        return case, outcome, False

    def _record(self, case: Case, outcome: Outcome, n_ops: int) -> None:
        findings, run = self.result.findings, self._pool.run
        assert outcome.failure is not None
        # Kept as it is, should the shrinking be interrupted.
        findings.append(Finding(case, outcome, Pattern(frozenset({outcome.failure.kind}), labels(case)), n_ops))
        seen = [*(entry.pattern for entry in self.result.known), *(finding.pattern for finding in findings[:-1])]

        def is_new(case: Case, outcome: Outcome) -> bool:
            return not any(outcome.failure and pattern.fits(case, outcome.failure) for pattern in seen)

        shrunk = shrink(case, outcome, run, wanted=is_new, fixed=self._fixed, level=self._level)
        new = self._finding(*shrunk, n_ops)
        findings.pop()
        for i, old in enumerate(findings):
            if self._explains(old, new):
                findings[i] = _with_kinds_of(old, new)
                return
        for old in [old for old in findings if self._explains(new, old)]:
            findings.remove(old)
            new = dataclasses.replace(_with_kinds_of(new, old), n_ops_before=min(old.n_ops_before, new.n_ops_before))
        findings.append(new)

    def _finding(self, case: Case, outcome: Outcome, n_ops: int) -> Finding:
        outcome = self._pool.explained(case, outcome)
        assert outcome.failure is not None
        pattern = Pattern.of(case, outcome.failure, self._pool.run)
        return Finding(case, outcome, pattern, n_ops, tuple(self._level.pictures(case, outcome)))

    def _explains(self, general: Finding, special: Finding) -> bool:
        """Whether one is the other with extra steps."""
        kinds = general.pattern.kinds | special.pattern.kinds
        return (
            (len(kinds) == 1 or kinds <= SILENT)
            and general.pattern.ops[-1:] == special.pattern.ops[-1:]
            and general.pattern.message == special.pattern.message
            and general.pattern.occurs_in(special.case)
            and not self._pool.run(general.pattern.avoided(special.case)).failure
        )

    def _count(self, outcome: Outcome) -> None:
        result, tally = self.result, outcome.tally
        result.n_cases += 1
        result.tally += Tally(tally.n_ops, tally.n_decodes, tally.n_near_ties) if outcome.failure else tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += outcome.counts.get(state, 1)
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1


def take_turns(searches: Sequence[Search], seconds: float | None) -> Iterator[Result]:
    """Run the searches a case at a time, yielding after each, so that the first finding comes early."""
    deadline = time.monotonic() + (seconds or float("inf"))
    waiting = deque((search.result, search.steps()) for search in searches)
    while waiting:
        (result, steps), start = waiting.popleft(), time.monotonic()
        running = next(steps, False) is None
        result.seconds += time.monotonic() - start
        if running and time.monotonic() < deadline:
            waiting.append((result, steps))
        yield result


def _with_kinds_of(finding: Finding, other: Finding) -> Finding:
    pattern = dataclasses.replace(finding.pattern, kinds=finding.pattern.kinds | other.pattern.kinds)
    return dataclasses.replace(finding, pattern=pattern)
