"""Searching many architectures: a few cases on every one, then the rest. Trouble with one is that one's result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvcheck.errors import UsageError, as_usage_errors
from kvcheck.findings.known import Known
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.search.loop import Search, in_turns
from kvcheck.search.options import SearchOptions
from kvcheck.search.results import Result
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


@dataclass
class Sweep:
    pool: Pool
    subjects: Mapping[str, Subject]
    """By the names of their results."""
    options: SearchOptions
    results: Sequence[Result]
    """Blank, or as an earlier run left them."""
    known: Sequence[Known] = ()
    baseline: Pool | None = None
    _searches: dict[str, Search] = field(default_factory=dict, init=False)

    def run(self) -> Iterator[Result]:
        """Yields after each case."""
        if len(self.results) > _AT_ONCE:
            yield from self._pass(SearchOptions.first_pass(self.pool.target))
        yield from self._pass(None)

    def _pass(self, until: int | None) -> Iterator[Result]:
        most = min(filter(None, (until, self.options.n_cases)), default=None)
        waiting = [each for each in self.results if self._wants_more(each, most)]
        while waiting:
            group, seconds = waiting[:_AT_ONCE], self._share(waiting)
            runs = [(each, self._steps(each, until)) for each in group if seconds != 0 or not each.n_cases]
            yield from in_turns(runs, seconds)
            del waiting[:_AT_ONCE]

    def _wants_more(self, result: Result, most: int | None) -> bool:
        search = self._searches.get(result.name)
        is_over = search.is_over if search else result.trouble or (result.n_cases and not result.memory)
        return not is_over and (most is None or result.n_cases < most)

    def _share(self, waiting: Sequence[Result]) -> float | None:
        """The seconds for the first group, such that all who wait end up with the same time."""
        if self.options.seconds is None:
            return None
        left = self.options.seconds - sum(result.seconds for result in self.results)
        each = (left + sum(result.seconds for result in waiting)) / len(waiting)
        return max(min(sum(each - result.seconds for result in waiting[:_AT_ONCE]), left), 0)

    def _steps(self, result: Result, until: int | None) -> Iterator[None]:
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
                yield from self._searches[result.name].steps(until)
        except TROUBLES as error:
            if result.memory or subject.is_named or self._baseline_builds(subject.recipe):
                result.trouble = str(error)
            else:
                result.n_cases = result.n_unopened = result.unsupported[str(error)] = 1

    def _baseline_builds(self, recipe: Recipe) -> bool:
        try:
            return bool(self.baseline and level_of(self.baseline.target).survey(self.baseline.target, recipe))
        except TROUBLES:
            return False
