"""Short cases: every form of operation, and every ordered pair of forms. They are the same in every run.

Most real faults shrink to two steps, so those are not left to chance. To start a context or a server costs more than
a short case does. So the cases go in tours, which share one, and whatever of its contents they leave intact.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvcheck.cases.batching import unbatched
from kvcheck.cases.case import Case
from kvcheck.cases.operation import Batching

Leg = tuple[str, ...]
"""One short case: the names of its forms."""
_LEGS_IN_A_TOUR = 50


@dataclass(frozen=True)
class Tour:
    setup: Case
    """With no operations."""
    state: str
    """The name of the prepared state from which each leg starts."""
    legs: tuple[Leg, ...]
    without: tuple[Batching, ...] = ()
    """Kinds of batch on which the target is known to fail, whatever the leg."""

    @property
    def has_pairs(self) -> bool:
        return any(len(leg) == 2 for leg in self.legs)

    def in_parts(self, n_legs: int = _LEGS_IN_A_TOUR) -> Iterator["Tour"]:
        return (replace(self, legs=self.legs[i : i + n_legs]) for i in range(0, len(self.legs), n_legs))


class Layout(NamedTuple):
    """A tour as one case. It lacks the legs that the target may not be sent."""

    case: Case
    ends: Sequence[tuple[Leg, int]]
    """Each leg, with the number of operations up to its end."""
    n_opening: int
    """The operations that prepare the first."""
    rest: tuple[Leg, ...] = ()
    """The legs that need a fresh start."""

    def without(self, batchings: Iterable[Batching]) -> "Layout":
        return functools.reduce(_without, batchings, self)


def _without(layout: Layout, batching: Batching) -> Layout:
    def moved(end: int) -> int:
        return len(unbatched(replace(layout.case, ops=layout.case.ops[:end]), batching).ops)

    ends = [(leg, moved(end)) for leg, end in layout.ends]
    return Layout(unbatched(layout.case, batching), ends, moved(layout.n_opening), layout.rest)


def alone(forms: Iterable[str]) -> list[Leg]:
    return [(form,) for form in forms]


def in_pairs(forms: Iterable[str]) -> list[Leg]:
    return [*itertools.product(forms, repeat=2)]
