"""Searching many architectures, stage by stage. Trouble with one is that one's result."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.findings.catalogue import CataloguedFault
from kvcheck.findings.known import Known, covers
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.search.intake import Intake
from kvcheck.search.loop import Search, in_turns
from kvcheck.search.options import STAGES, SearchOptions, Stage
from kvcheck.search.recheck import faults_to_replay, recheck
from kvcheck.search.results import MANY_ROWS, OTHERS, Result
from kvcheck.workers.pool import Pool
from kvengine import EngineError

_AT_ONCE = 4
"""How many architectures take turns. More would push each other's models out of the caches."""
TROUBLES = (UsageError, EngineError, OSError)


@dataclass(frozen=True)
class Subject:
    """An architecture, or a model's file."""

    recipe: Recipe
    is_named: bool = True
    """Whether the user named it. One that only matched a pattern is skipped if no build can make its model."""


def other_faults(target: object, subjects: Mapping[str, Subject], options: SearchOptions) -> list[CataloguedFault]:
    """Those that none of these architectures replays."""
    recipes = [subject.recipe for subject in subjects.values()]
    faults = faults_to_replay(target, recipes[0]) if Stage.CATALOGUE in (options.stages or STAGES) else []
    others = (fault for fault in faults if not any(covers((fault.case.arch,), each.arch) for each in recipes))
    return [*options.share_of(others)]


@dataclass
class Sweep:
    pool: Pool
    subjects: Mapping[str, Subject]
    """By the names of their results."""
    options: SearchOptions
    results: Sequence[Result]
    """Blank, or as an earlier run left them. One may be named `OTHERS`."""
    known: Sequence[Known] = ()
    baseline: Pool | None = None
    deadline: float = math.inf
    """After this time of `time.monotonic`, no case is begun, but for an architecture's first."""
    _searches: dict[str, Search] = field(default_factory=dict, init=False)

    def run(self) -> Iterator[Result]:
        """Yields after each case."""
        if len(self.results) <= MANY_ROWS:  # else it would build every model before the first case
            yield from self._pass([Stage.CATALOGUE])
        yield from in_turns([(each, self._others(each)) for each in self.results if each.name == OTHERS], self._left())
        if len(self.subjects) > _AT_ONCE:
            yield from self._pass(STAGES, SearchOptions.first_pass(self.pool.target))
            yield from self._pass([Stage.CATALOGUE, Stage.SHORT])
        yield from self._pass(STAGES)

    def _pass(self, stages: Collection[Stage], until: int | None = None) -> Iterator[Result]:
        waiting = [each for each in self.results if each.name in self.subjects and self._wants_more(each, until)]
        while waiting:
            # A pass that ends by itself may take all the time. The last shares it out.
            seconds = self._share(waiting) if stages == STAGES and until is None else self._left()
            group = [each for each in waiting[:_AT_ONCE] if seconds or not each.n_cases]
            yield from in_turns([(each, self._steps(each, stages, until)) for each in group], seconds)
            del waiting[:_AT_ONCE]

    def _wants_more(self, result: Result, until: int | None) -> bool:
        search = self._searches.get(result.name)
        is_over = search.is_over if search else result.trouble or (result.n_cases and not result.memory)
        return not is_over and (until is None or result.n_cases < until)

    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def _share(self, waiting: Sequence[Result]) -> float:
        """The seconds for the first group, such that all who wait end up with the same time."""
        left = self._left()
        each = (left + sum(result.seconds for result in waiting)) / len(waiting)
        return max(min(sum(each - result.seconds for result in waiting[:_AT_ONCE]), left), 0)

    def _steps(self, result: Result, stages: Collection[Stage], until: int | None) -> Iterator[None]:
        subject = self.subjects[result.name]
        try:
            with as_usage_errors():
                if result.name not in self._searches:
                    self._searches[result.name] = Search(
                        self.pool,
                        subject.recipe,
                        self.options,
                        self.known,
                        baseline=self.baseline,
                        result=result,
                        peers=self.results,
                    )
                spared = [Stage.SHORT] if self._can_do_without_short_cases(result) else []
                yield from self._searches[result.name].steps([each for each in stages if each not in spared], until)
        except TROUBLES as error:
            if result.memory or subject.is_named or self._baseline_builds(subject.recipe):
                result.trouble = str(error)
            else:
                result.n_cases = result.n_unopened = result.unsupported[str(error)] = 1

    def _can_do_without_short_cases(self, result: Result) -> bool:
        """Of many architectures, only the first with each kind of memory gets them, unless there is nothing else."""
        if len(self.results) <= MANY_ROWS or Stage.DRAWN not in (self.options.stages or STAGES):
            return False
        alike = (each for each in self.results if each.memory == result.memory)
        return next((each for each in alike if not each.is_unopened), result) is not result

    def _others(self, result: Result) -> Iterator[None]:
        recipe, target = replace(next(iter(self.subjects.values())).recipe, arch=""), self.pool.target
        faults, result.target = other_faults(target, self.subjects, self.options), (target.name, self.pool.version)
        archs = {fault.case.arch for fault in faults}
        known = [each for each in self.known if each.is_for(target) and any(covers(each.archs, a) for a in archs)]
        intake = Intake(self.pool, result, recipe.fixed, known, baseline=self.baseline, peers=self.results)
        try:
            with as_usage_errors():
                intake.confirm_known()
                yield from recheck(intake, faults, recipe)
        except TROUBLES as error:
            result.trouble = str(error)

    def _baseline_builds(self, recipe: Recipe) -> bool:
        try:
            return bool(self.baseline and level_of(self.baseline.target).survey(self.baseline.target, recipe))
        except TROUBLES:
            return False
