"""The search on one architecture: its catalogued faults, its short cases, and then drawn ones."""

import itertools
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Occasion, Outcome, Status
from kvcheck.cases.requests import has_images
from kvcheck.checks.returns import HANG
from kvcheck.checks.window import WRONG_WINDOW, WindowEdge
from kvcheck.errors import UsageError
from kvcheck.findings.known import Known, covers
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import Survey, level_of
from kvcheck.models.protocol import thresholds_of
from kvcheck.oracle.choice import OracleKind, exact_model
from kvcheck.protocols.setup import suited
from kvcheck.running.influence import with_one_layer
from kvcheck.running.states import USUAL_EVENTS, RareState, State
from kvcheck.search.controls import Controls
from kvcheck.search.dropped import only_in_baseline
from kvcheck.search.intake import Intake, setting
from kvcheck.search.options import STAGES, SearchOptions, Stage
from kvcheck.search.recheck import faults_to_replay, recheck
from kvcheck.search.results import Result
from kvcheck.search.touring import Touring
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
        self._survey = survey = self._level.survey(pool.target, recipe)
        model = survey.blank.build_model()
        if not result.n_cases:
            exact = exact_model(replace(survey.blank, self_replay=recipe.self_replay))
            values = (setting(name, value) for name, values in survey.options.items() for value in values)
            result.arch, result.memory, result.quirks = model.arch, model.memory_spec.kind, survey.quirks
            result.oracle = survey.oracle or (OracleKind.EXACT if exact else OracleKind.SELF_REPLAY)
            result.reached, result.essential = dict.fromkeys(survey.states, 0), survey.essential
            result.untried = [*survey.calls, *dict.fromkeys(values)]
            result.thresholds = thresholds_of(model)
        result.target = pool.target.name, pool.version
        known = [entry for entry in known if entry.is_for(pool.target) and covers(entry.archs, model.arch)]
        _require_states(known, survey)
        fixed = {*survey.blank.model, *recipe.fixed}
        self._intake = Intake(pool, result, fixed, known, rates_apply=recipe.is_usual, baseline=baseline, peers=peers)
        self._triage = self._intake.triage
        self._controls = Controls(pool, self._triage, result, survey.blank, recipe.fixed)
        self._has_probed_window = bool(result.checks[Occasion(WindowEdge.name)])

    def steps(self, stages: Collection[Stage] = STAGES, until: int | None = None) -> Iterator[None]:
        """Yields after each case or tour of those of these stages that are asked for, until the result has so many."""
        if self.is_over:
            return
        self._intake.confirm_known()
        runs = {Stage.CATALOGUE: self._catalogue, Stage.SHORT: self._short, Stage.DRAWN: self._drawn}
        for stage in [stage for stage in self._options.stages or () if stage in stages]:
            for _ in runs[stage]():
                yield
                if self.is_over or (until and self.result.n_cases >= until):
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
        self._intake.confirm_known()
        outcome, result = self._pool.run(case), self.result
        result.untried = [each for each in result.untried if "=" not in each]  # one case has one value of each
        steps = enumerate(outcome.steps, 1)
        result.not_sent = tuple(n for n, step in steps if step.status is Status.NOT_SENT and not step.probe)
        self._intake.take(suited(case, self._pool.target), outcome, Stage.DRAWN, as_it_is=True)
        return outcome

    def _catalogue(self) -> Iterator[None]:
        result, faults = self.result, faults_to_replay(self._pool.target, self._recipe)
        own = [*self._options.share_of(fault for fault in faults if covers((fault.case.arch,), result.arch))]
        if self._options.stages != (Stage.CATALOGUE,):
            result.controls = result.controls or {}
        elif not own:
            result.n_cases = result.n_unopened = result.unsupported["the catalogue has no fault of it"] = 1
        return recheck(self._intake, own, self._recipe)

    def _short(self) -> Iterator[None]:
        self._begin()
        blank = replace(self._survey.blank, strict=self._recipe.strict, self_replay=self._recipe.self_replay)
        tours = [*self._level.tours(self._pool.target, blank, self._recipe.fixed)]
        if self._survey.is_slow and not self._options.is_thorough(self._pool.target):
            self.result.short.n_spared = sum(tour.has_pairs for tour in tours)
            tours = [tour for tour in tours if not tour.has_pairs]
        self.result.short.n_setups = len({repr(tour.setup) for tour in tours})
        self.result.short.n_tours = len(tours := [*self._options.share_of(tours)])
        for case, outcome in Touring(self._intake, tours, lambda: self.is_over).steps():
            self._test_our_sight(case, outcome)
            yield

    def _drawn(self) -> Iterator[None]:
        self._begin()
        options = self._options
        indices = itertools.islice(options.share_of(itertools.count()), self.result.n_drawn, options.n_drawn)
        for case, outcome in self._pool.run_all(DrawAndRun(self._recipe, options.seed, i) for i in indices):
            self._intake.take(case, outcome, Stage.DRAWN)
            self._test_our_sight(case, outcome)
            yield

    def _begin(self) -> None:
        self.result.controls = self.result.controls or {}
        if (baseline := self._intake.baseline) and not self.result.n_cases:
            for case in only_in_baseline(self._pool.target, baseline, self._recipe, self._options.seed):
                self._triage.follow_up(case, self._pool.run(case))

    def _test_our_sight(self, case: Case, outcome: Outcome) -> None:
        if not outcome.unsupported and not self.result.findings:
            self._controls.try_beside(case)
            self._probe_window(outcome)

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


def replay_into(
    result: Result, pool: Pool, case: Case, known: Sequence[Known], baseline: Pool | None = None
) -> Outcome:
    recipe = Recipe(case.arch, case.model, self_replay=case.self_replay or has_images(case.ops))
    return Search(pool, recipe, SearchOptions(), known, baseline=baseline, result=result).replay(case)


def _require_states(known: Sequence[Known], survey: Survey) -> None:
    """A server names its own, so only now can they be told from slips."""
    states = {*survey.states, *(RareState if survey.essential else State)}
    for entry in known:
        for state in entry.pattern.reached - states - USUAL_EVENTS:
            raise UsageError(f"known finding {entry.number}: {unknown('state', state, states)}")


def in_turns(runs: Sequence[tuple[Result, Iterator[None]]], seconds: float | None = None) -> Iterator[Result]:
    """A step of each at a time, so that the first finding comes early. Each has at least one turn."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    waiting = deque(runs)
    while waiting:
        (result, steps), start = waiting.popleft(), time.monotonic()
        try:
            running = next(steps, False) is None
        finally:
            result.seconds += time.monotonic() - start
        if running and time.monotonic() < deadline:
            waiting.append((result, steps))
        yield result
