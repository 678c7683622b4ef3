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
        """Returns what is left of the tour. It is never steered as a whole, as that takes steps out of other legs."""
        if not layout.ends or self._is_over():
            return []
        legs, n_steps = [leg for leg, _ in layout.ends], len(outcome.steps)
        if outcome.failure is None:
            if not self._intake.take(layout.case, outcome, Stage.SHORT).unsupported:
                self._short.count(legs, n_failed=len(legs) if tour.without else 0)
            return [*replace(tour, legs=layout.rest).in_parts()]
        n_passed = min(sum(end < n_steps for _, end in layout.ends), len(legs) - 1)
        failing = self._take_failing(replace(tour, legs=(legs[n_passed],)), layout, outcome)
        done, rest = legs[: n_passed + 1], replace(tour, legs=(*legs[n_passed + 1 :], *layout.rest))
        self._short.count(done, n_failed=len(done) if tour.without else 1)
        if n_passed == 0 and (batching := self._intake.triage.batch_to_blame(*failing)):
            return [*replace(rest, without=(*tour.without, batching)).in_parts()]
        if n_steps <= layout.n_opening:  # each of the others would fail there too
            self._short.count(legs[1:], n_failed=len(legs) - 1)
            return []
        return [*rest.in_parts(_LEGS_AFTER_A_FAILURE)]

    def _take_failing(self, leg: Tour, layout: Layout, outcome: Outcome) -> tuple[Case, Outcome]:
        """By itself, unless it needs the legs before it. Returns what was taken."""
        case = self._lay_out(leg).case
        if case.ops and case != layout.case and (again := self._pool.run(case)).failure:
            self._intake.count_up_to_its_failure(layout.case, outcome)
            outcome = again
        else:
            case = replace(layout.case, ops=layout.case.ops[: len(outcome.steps)])
        self._intake.take(case, outcome, Stage.SHORT)
        return case, outcome

    def _lay_out(self, tour: Tour) -> Layout:
        return level_of(self._pool.target).lay_out(self._pool.target, tour)
