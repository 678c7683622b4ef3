"""The search on one architecture: draw cases, run them, and keep count."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Occasion, Outcome, Status
from kvcheck.checks.returns import HANG
from kvcheck.checks.window import WRONG_WINDOW, WindowEdge
from kvcheck.errors import UsageError
from kvcheck.findings.known import Known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import Survey, level_of
from kvcheck.models.protocol import thresholds_of
from kvcheck.oracle.choice import OracleKind, exact_model
from kvcheck.protocols.setup import suited
from kvcheck.running.influence import with_one_layer
from kvcheck.running.states import USUAL_EVENTS, RareState, State
from kvcheck.search.baseline import Baseline
from kvcheck.search.controls import Controls
from kvcheck.search.dropped import only_in_baseline
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Result
from kvcheck.search.triage import Triage
from kvcheck.workers.messages import DrawAndRun
from kvcheck.workers.pool import Pool
from kvengine.ext import unknown

_MOST_UNOPENED = 30
_MOST_HANGS = 3
"""After so many cases, more would only waste the time of other architectures."""


class Search:
    def __init__(
        self,
        pool: Pool,
        recipe: Recipe,
        options: SearchOptions,
        known: Sequence[Known] = (),
        *,
        baseline: Pool | None = None,
        result: Result | None = None,
        peers: Sequence[Result] = (),
    ) -> None:
        """Raises at once if the architecture or a fixed value is not valid.

        It goes on from `result`, if that has cases. `peers` are the results for the run's other architectures.
        """
        self._pool, self._recipe, self._level = pool, recipe, level_of(pool.target)
        self._options = options.for_target(pool.target)
        self.result = result = result or Result(recipe.arch)
        survey = self._level.survey(pool.target, recipe)
        model = survey.blank.build_model()
        if not result.n_cases:
            exact = exact_model(replace(survey.blank, self_replay=recipe.self_replay))
            values = (_setting(name, value) for name, values in survey.options.items() for value in values)
            result.arch, result.memory, result.quirks = model.arch, model.memory_spec.kind, survey.quirks
            result.oracle = survey.oracle or (OracleKind.EXACT if exact else OracleKind.SELF_REPLAY)
            result.reached, result.essential = dict.fromkeys(survey.states, 0), survey.essential
            result.untried = [*survey.calls, *dict.fromkeys(values)]
            result.thresholds = thresholds_of(model)
        result.target = pool.target.name, pool.version
        self._known = [entry for entry in known if entry.is_for(pool.target, model.arch)]
        _require_states(self._known, survey)
        self._survey, self._has_probed_window = survey, bool(result.checks[Occasion(WindowEdge.name)])
        self._baseline, fixed = Baseline(baseline) if baseline else None, {*survey.blank.model, *recipe.fixed}
        self._triage = Triage(pool, result, fixed, rates_apply=recipe.is_usual, baseline=self._baseline, peers=peers)
        self._controls = Controls(pool, self._triage, result, survey.blank, recipe.fixed)
        # What is fixed is what would be new, if the two builds changed places.
        mirror = Result(result.arch, oracle=result.oracle, findings=result.fixed, name=result.name)
        self._fixes = baseline and Triage(baseline, mirror, fixed, baseline=Baseline(pool), peers=peers)

    def steps(self, until: int | None = None) -> Generator[None, None, None]:
        """Runs one case at each step, until the result has that many or the options' number."""
        options = self._options
        share = itertools.islice(itertools.count(), options.shard[0] - 1, options.limit, options.shard[1])
        jobs = (DrawAndRun(self._recipe, options.seed, i) for i in itertools.islice(share, self.result.n_cases, until))
        if self.is_over:
            return
        self._confirm_known()
        self.result.controls = self.result.controls or {}
        if self._baseline and not self.result.n_cases:
            for case in only_in_baseline(self._pool.target, self._baseline, self._recipe, options.seed):
                self._triage.follow_up(case, self._pool.run(case))
        for case, outcome in self._pool.run_all(jobs):
            self._take(case, outcome)
            if not outcome.unsupported and not self.result.findings:
                self._controls.try_beside(case)
                self._probe_window(outcome)
            yield
            if self.is_over:
                return

    @property
    def is_over(self) -> bool:
        result = self.result
        return (
            len(result.findings) >= self._options.max_findings
            or result.n_unopened == result.n_cases >= _MOST_UNOPENED
            or sum(each.n_cases for each in result.listed if each.failure.kind is HANG) >= _MOST_HANGS
            or bool(result.trouble)
        )

    def replay(self, case: Case) -> Outcome:
        """Run one case. A failure that is not known becomes a finding as it is, without shrinking."""
        self._confirm_known()
        outcome, result = self._pool.run(case), self.result
        result.untried = [each for each in result.untried if "=" not in each]  # one case has one value of each
        steps = enumerate(outcome.steps, 1)
        result.not_sent = tuple(n for n, step in steps if step.status is Status.NOT_SENT and not step.probe)
        self._take(suited(case, self._pool.target), outcome, as_it_is=True)
        return outcome

    def _probe_window(self, outcome: Outcome) -> None:
        """Once, as soon as self-replay has judged a case."""
        is_by_self_replay = self.result.oracle is OracleKind.SELF_REPLAY or outcome.other_arithmetic is not None
        if self._has_probed_window or not is_by_self_replay:
            return
        self._has_probed_window = True
        plain = replace(self._survey.blank, ops=(self._level.simplest,), self_replay=True)
        if "n_layer" not in self._recipe.fixed and (case := with_one_layer(plain)):
            probed = self._pool.run(case)
            if probed.failure and probed.failure.kind is WRONG_WINDOW:  # no other failure of so odd a model counts
                self._triage.follow_up(case, probed)
            self.result.checks.update({each: n for each, n in probed.checks.items() if each.check == WindowEdge.name})

    def _confirm_known(self) -> None:
        result, outcomes = self.result, {entry: entry.case and self._pool.run_once(entry.case) for entry in self._known}
        result.gone = [entry for entry, each in outcomes.items() if each and not each.failure and not each.unsupported]
        result.known = Counter({entry: result.known[entry] for entry in self._known if entry not in result.gone})

    def _take(self, case: Case, outcome: Outcome, *, as_it_is: bool = False) -> None:
        result = self.result
        if outcome.failure and outcome.failure.kind is HANG:  # it counts only if it comes again
            outcome = self._pool.run(case)
            result.n_stalls += not (outcome.failure and outcome.failure.kind is HANG)
        if outcome.instead:  # the fault, if it comes again, is that other case's
            self._triage.follow_up(outcome.instead, self._pool.run(outcome.instead))
        if outcome.sent:
            options = self._level.options_of(self._pool.target, case).items()
            done = [step for step in outcome.sent if step.status is not Status.FAILED or outcome.failure]
            result.abandoned += Counter(step.op.name for step in outcome.sent[len(done) :])
            tried = {*(step.op.name for step in done), *itertools.starmap(_setting, options)}
            result.untried = [each for each in result.untried if each not in tried]
        case, outcome = self._triage.follow_up(case, outcome, as_it_is=as_it_is)
        if self._baseline and self._fixes and not outcome.failure:
            other = self._baseline.beside(case, outcome)
            if other.failure and not outcome.unsupported:
                self._fixes.note_fix(suited(case, self._baseline.pool.target), other, as_it_is=as_it_is)
        result.n_cases += 1
        result.checks += outcome.checks
        result.tally += replace(outcome.tally, error=0, tolerance=0) if outcome.failure else outcome.tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += outcome.counts.get(state, 1)
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1
            result.n_unopened += not outcome.steps and not outcome.instead
        elif outcome.other_arithmetic is not None:
            result.other_arithmetic[outcome.other_arithmetic] += 1


def replay_into(
    result: Result, pool: Pool, case: Case, known: Sequence[Known], baseline: Pool | None = None
) -> Outcome:
    recipe = Recipe(case.arch, case.model, self_replay=case.self_replay)
    return Search(pool, recipe, SearchOptions(), known, baseline=baseline, result=result).replay(case)


def _require_states(known: Sequence[Known], survey: Survey) -> None:
    """A server names its own, so only now can they be told from slips."""
    states = {*survey.states, *(RareState if survey.essential else State)}
    for entry in known:
        for state in entry.pattern.reached - states - USUAL_EVENTS:
            raise UsageError(f"known finding {entry.number}: {unknown('state', state, states)}")


def _setting(name: str, value: object) -> str:
    return f"{name}={value}".lower()


def take_turns(searches: Sequence[Search], seconds: float | None) -> Iterator[Result]:
    """Run the searches a case at a time, yielding after each, so that the first finding comes early."""
    return in_turns([(search.result, search.steps()) for search in searches], seconds)


def in_turns(runs: Sequence[tuple[Result, Iterator[None]]], seconds: float | None) -> Iterator[Result]:
    """Each has at least one turn."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    waiting = deque(runs)
    while waiting:
        (result, steps), start = waiting.popleft(), time.monotonic()
        running = next(steps, False) is None
        result.seconds += time.monotonic() - start
        if running and time.monotonic() < deadline:
            waiting.append((result, steps))
        yield result
