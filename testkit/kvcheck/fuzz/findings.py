"""A finding: a shrunk failure, and its pattern."""

from dataclasses import dataclass

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Failure, Outcome
from kvcheck.fuzz.patterns import Pattern


@dataclass(frozen=True)
class Finding:
    case: Case
    outcome: Outcome
    pattern: Pattern
    n_ops_before: int = 0
    """How many operations the search had checked when it first failed."""

    @property
    def failure(self) -> Failure:
        assert self.outcome.failure is not None
        return self.outcome.failure
