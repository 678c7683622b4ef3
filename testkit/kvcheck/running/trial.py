"""What running a case is at either level."""

import abc
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kvcheck.cases.case import Case
from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Occasion, Outcome, Status, Step, Tally
from kvcheck.checks import CHECKS
from kvcheck.protocols.declarations import Placing
from kvcheck.running.guard import Watcher, aside, unwatched


class Trial(abc.ABC):
    """One run of one case, under the eyes of every check."""

    def __init__(self, target: Any, case: Case, *, explain: bool, watch: Watcher) -> None:
        """`explain` asks for an explanation of wrong logits."""
        self.target, self.case, self.explain, self.watch = target, case, explain, watch
        self.steps: list[Step] = []
        self.tally = Tally()
        self.occasions: Counter[Occasion] = Counter()
        self.checks = [check(self.occasions) for check in CHECKS]

    @abc.abstractmethod
    def run(self, *, probe: bool = True) -> Outcome: ...

    @property
    @abc.abstractmethod
    def shares_arithmetic(self) -> bool:
        """Whether the target computes with kvengine's own graphs."""

    @property
    @abc.abstractmethod
    def pins(self) -> Mapping[str, Any]:
        """The hyperparameters that the target hard-codes."""

    @abc.abstractmethod
    def plain_case(self) -> Case:
        """This one's model, with no operations, and options under which the cache has least to do."""

    @abc.abstractmethod
    def ways_in(self, plain: Case) -> Iterator["WayIn"]:
        """Each way that the target has to compute a few tokens."""

    @abc.abstractmethod
    def reading(self, text: tuple[int, ...]) -> Operation:
        """The one operation that has the target compute a text."""

    def finished(self) -> Outcome:
        """Of `run`, with where the cache lay."""
        outcome = self.run()
        is_told = outcome.sent and isinstance(self.target, Placing)
        return replace(outcome, cache_on=tuple(self.target.cache_on(self.case))) if is_told else outcome

    def another(self, case: Case, target: Any = None) -> Outcome:
        """Run a case on the side, with no probes."""
        with aside(self.watch, case):
            return type(self)(target or self.target, case, explain=False, watch=unwatched).run(probe=False)

    def begin(self, op: Operation, *, probe: bool) -> None:
        """The step counts as failed until it ends."""
        self.steps.append(Step(op, Status.FAILED, probe=probe))
        self.watch(self.steps[-1])

    def end(self, status: Status, note: str) -> None:
        self.steps[-1] = replace(self.steps[-1], status=status, note=note)
        self.watch(self.steps[-1])


FIRST_TOKENS = (7, 44, 81, 118)
"""Each is computed alone. It has no past, so no fault of a cache's bookkeeping can move its logits."""


class WayIn(NamedTuple):
    target: Any
    case: Case
    is_cacheless: bool = False


def filler(length: int, n_vocab: int) -> tuple[int, ...]:
    return tuple((7 + 37 * i) % n_vocab for i in range(length))
