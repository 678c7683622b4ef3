"""The two oracles that say what a decode's logits should be, and which of them judges a case."""

import enum
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from kvcheck.cases.case import Case
from kvcheck.cases.operation import Operation
from kvcheck.errors import Unsupported
from kvcheck.models.protocol import AnyModel
from kvcheck.oracle.history import Entry, Record
from kvcheck.oracle.onepass import OnePass, Piece
from kvcheck.oracle.replay_plan import Planner, Route
from kvengine import Model
from kvengine.ext import HostArray


class OracleKind(enum.StrEnum):
    EXACT = "exact"
    SELF_REPLAY = "self-replay"
    WORKER = "worker"


class Oracle(Protocol):
    def logits(self, pieces: Sequence[Piece]) -> HostArray:
        """A row for each new token. Asked once for the tokens of every accepted decode, in order."""


class Replayer(Protocol):
    planner: Planner

    def run(self, route: Route, follows: Record | None, steps: Sequence[Operation]) -> HostArray:
        """The logits of the route's last decode. `steps` lead there from where the token `follows` was decoded."""


class SelfReplayOracle:
    """It asks other sessions of the target, by a route that shares little with the case's own."""

    def __init__(self, replayer: Replayer, model: AnyModel) -> None:
        self._replayer = replayer
        self._ties = OnePass(model) if isinstance(model, Model) and model.memory_spec.indexers else None

    def logits(self, pieces: Sequence[Piece]) -> HostArray:
        if self._ties:  # only for the margins: rounding can flip a selection between two routes as well
            self._ties.logits(pieces)
        return np.concatenate([self._replayed(past, new) for past, new in pieces])

    def _replayed(self, past: Sequence[Entry], new: Sequence[Entry]) -> HostArray:
        route, steps = self._replayer.planner.plan(past, new)
        return self._replayer.run(route, past[-1].record if past else None, steps)[-len(new) :]


def exact_model(case: Case) -> Model | None:
    """The model, if the exact oracle can judge the case."""
    model = case.build_model()
    is_bounded = case.context.changed().get("max_kv_size")
    return model if isinstance(model, Model) and not case.self_replay and not is_bounded else None


def oracle_for(case: Case, replayer: Replayer) -> Oracle:
    if reason := getattr(case.build_model(), "unfit", None):
        raise Unsupported(f"{case.build_model().arch} cannot be judged, as {reason}")
    return OnePass(model) if (model := exact_model(case)) else SelfReplayOracle(replayer, case.build_model())
