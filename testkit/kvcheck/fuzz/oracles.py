"""Choosing the oracle that says what a decode's logits should be."""

from collections.abc import Sequence
from typing import Protocol

from kvcheck.cases.case import Case
from kvcheck.cases.ops import Op
from kvcheck.errors import Unsupported
from kvcheck.fuzz.self_replay import SelfReplayOracle
from kvcheck.oracle.history import Entry, History
from kvcheck.oracle.reference import reference_logits
from kvcheck.targets.protocol import Target
from kvengine import Model
from kvengine.ext import HostArray


class Oracle(Protocol):
    def edited(self, before: History, op: Op) -> None:
        """Told of each accepted operation that is not a decode."""

    def logits(self, seq: int, past: Sequence[Entry], new: Sequence[Entry]) -> HostArray:
        """A row for each new token of a sequence. Asked for every sequence of every accepted decode, in order."""

    def close(self) -> None: ...


class ExactOracle:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._last: tuple[Sequence[Entry], HostArray] | None = None

    def edited(self, before: History, op: Op) -> None:
        """The history is all that it needs."""

    def logits(self, seq: int, past: Sequence[Entry], new: Sequence[Entry]) -> HostArray:
        if self._last is None or self._last[0] != new:  # sequences that share tokens share their records
            self._last = new, reference_logits(self.model, past, new)
        return self._last[1]

    def close(self) -> None:
        self._last = None


def oracle_for(target: Target, case: Case) -> Oracle:
    model = case.build_model()
    if reason := getattr(model, "unfit", None):
        raise Unsupported(f"{model.arch} cannot be judged, as {reason}")
    if case.self_replay or not isinstance(model, Model):
        return SelfReplayOracle(target, case)
    return ExactOracle(model)
