"""The second stage: running tours of short cases. A leg that fails is taken out, and the others go on without it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome
from kvcheck.generate.tours import Layout, Tour
from kvcheck.levels import level_of
from kvcheck.search.intake import Intake
from kvcheck.search.options import Stage
from kvcheck.workers.messages import LayOutAndRun

_LEGS_AFTER_A_FAILURE = 8
"""Logits are compared in bulk, so all that follows a failing leg has run in vain."""


class Touring:
    def __init__(self, intake: Intake, tours: Sequence[Tour], is_over: Callable[[], bool]) -> None:
        self._intake, self._tours, self._is_over = intake, tours, is_over
        self._pool, self._short = intake.pool, intake.result.short

    def steps(self) -> Iterator[tuple[Case, Outcome]]:
        """Yields the case of each tour that is still waiting, once it has been dealt with."""
        waiting = self._tours[self._short.n_tours_done :]
        for tour, (layout, outcome) in zip(waiting, self._run_all(waiting), strict=True):
            rest = self._take(tour, layout, outcome)
            while rest and not self._is_over():
                taken = [self._take(each, *ran) for each, ran in zip(rest, self._run_all(rest), strict=True)]
                rest = [each for tours in taken for each in tours]
            self._short.n_tours_done += 1
            if layout.ends:
                yield layout.case, outcome

    def _run_all(self, tours: Sequence[Tour]) -> Iterator[tuple[Layout, Outcome]]:
        for tour, (ran, outcome) in zip(tours, self._pool.run_all(map(LayOutAndRun, tours)), strict=True):
            # Of a worker that has died, only the case is left.
            yield (ran if isinstance(ran, Layout) else self._lay_out(tour)), outcome

    def _take(self, tour: Tour, layout: Layout, outcome: Outcome) -> list[Tour]:
        """Returns what is left of the tour."""
        if not layout.ends or self._is_over():
            return []
        legs, n_steps = [leg for leg, _ in layout.ends], len(outcome.steps)
        is_a_legs = outcome.failure is not None and n_steps > layout.n_opening
        if is_a_legs and not self._intake.triage.needs_only_a_batch(layout.case, outcome):
            n_passed = min(sum(end < n_steps for _, end in layout.ends), len(legs) - 1)
            self._take_failing(replace(tour, legs=(legs[n_passed],)), layout, outcome)
            self._short.count(legs[: n_passed + 1])
            self._short.n_failed += 1
            return [*replace(tour, legs=(*legs[n_passed + 1 :], *layout.rest)).in_parts(_LEGS_AFTER_A_FAILURE)]
        final = self._intake.take(layout.case, outcome, Stage.SHORT)
        if not final.unsupported:
            self._short.count(legs)
            self._short.n_failed += len(legs) if final.failure else 0
        return [*replace(tour, legs=layout.rest).in_parts()]

    def _take_failing(self, leg: Tour, layout: Layout, outcome: Outcome) -> None:
        """By itself, unless it needs the legs before it."""
        alone = self._lay_out(leg).case
        if alone.ops and alone != layout.case and (again := self._pool.run(alone)).failure:
            self._intake.count_up_to_its_failure(layout.case, outcome)
            self._intake.take(alone, again, Stage.SHORT)
        else:
            self._intake.take(replace(layout.case, ops=layout.case.ops[: len(outcome.steps)]), outcome, Stage.SHORT)

    def _lay_out(self, tour: Tour) -> Layout:
        return level_of(self._pool.target).lay_out(self._pool.target, tour)
