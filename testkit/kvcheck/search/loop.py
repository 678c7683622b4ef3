"""The search: draw cases, run them, and keep count."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Status
from kvcheck.findings.known import Known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.oracle.choice import OracleKind, exact_model
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Result
from kvcheck.search.triage import Triage
from kvcheck.targets.protocol import version_of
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
        values = (_setting(name, value) for name, values in survey.options.items() for value in values)
        self.result = Result(
            model.arch,
            model.memory_spec.kind,
            oracle,
            reached,
            survey.quirks,
            target=(pool.target.name, version_of(pool.target)),
        )
        self.result.untried, self.result.essential = [*survey.calls, *dict.fromkeys(values)], survey.essential
        self.is_usual = recipe == Recipe(recipe.arch)
        """Whether cases are drawn as in a default run, which is what a known finding's rate is of."""
        self._triage = Triage(pool, self.result, {*survey.blank.model, *recipe.fixed}, rates_apply=self.is_usual)
        self._known = [entry for entry in known if entry.is_for(pool.target, model.arch)]

    def steps(self) -> Iterator[None]:
        """Runs one case at each step."""
        options = self._options
        share = itertools.islice(itertools.count(), options.shard[0] - 1, options.limit, options.shard[1])
        self._confirm_known()
        for case, outcome in self._pool.run_all(DrawAndRun(self._recipe, options.seed, index) for index in share):
            self._take(case, outcome)
            yield
            if len(self.result.findings) >= options.max_findings:
                return

    def replay(self, case: Case) -> Outcome:
        """Run one case. A failure that is not known becomes a finding as it is, without shrinking."""
        self._confirm_known()
        outcome = self._pool.run(case)
        self.result.untried = [
            each for each in self.result.untried if "=" not in each
        ]  # one case has one value of each
        steps = enumerate(outcome.steps, 1)
        self.result.not_sent = tuple(n for n, step in steps if step.status is Status.NOT_SENT and not step.probe)
        self._take(suited(case, self._pool.target), outcome, as_it_is=True)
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

    def _take(self, case: Case, outcome: Outcome, *, as_it_is: bool = False) -> None:
        result = self.result
        if outcome.instead:  # the fault, if it comes again, is that other case's
            self._triage.follow_up(outcome.instead, self._pool.run(outcome.instead))
        if outcome.sent:
            options = self._level.options_of(self._pool.target, case).items()
            tried = {*(step.op.name for step in outcome.sent), *itertools.starmap(_setting, options)}
            result.untried = [each for each in result.untried if each not in tried]
        outcome = self._triage.follow_up(case, outcome, as_it_is=as_it_is)
        result.n_cases += 1
        result.tally += dataclasses.replace(outcome.tally, error=0, tolerance=0) if outcome.failure else outcome.tally
        for state in outcome.reached & result.reached.keys():
            result.reached[state] += outcome.counts.get(state, 1)
        if outcome.unsupported:
            result.unsupported[outcome.unsupported] += 1
            result.n_unopened += not outcome.steps and not outcome.instead
        elif outcome.other_arithmetic is not None:
            result.other_arithmetic[outcome.other_arithmetic] += 1


def _setting(name: str, value: object) -> str:
    return f"{name}={value}".lower()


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
