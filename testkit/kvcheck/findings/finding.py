"""A finding: a shrunk failure, and its pattern."""

from dataclasses import dataclass, field

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Failure, Outcome
from kvcheck.cases.picture import Picture
from kvcheck.findings.patterns import Pattern


@dataclass(frozen=True)
class Finding:
    case: Case
    outcome: Outcome
    pattern: Pattern
    n_ops_before: int = 0
    """How many operations the search had checked when it first failed."""
    pictures: tuple[Picture, ...] = field(default=(), repr=False)
    """One for each step."""
    replays: tuple[int, int] = (0, 0)
    """How many replays of the case failed, and how many there were."""
    n_cases: int = 1
    """How many of the search's cases ran into it."""

    @property
    def flaky(self) -> bool:
        return self.failure.flaky or self.replays[0] < self.replays[1]

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure is not None
        return self.outcome.failure
