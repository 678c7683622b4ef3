"""What passes between the harness and its own worker processes, pickled."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kvcheck.cases.case import Case
from kvcheck.cases.outcome import Outcome, Step
from kvcheck.generate.choices import SeededChoices
from kvcheck.generate.recipe import Recipe
from kvcheck.levels import level_of
from kvcheck.targets.choice import TargetChoice
from kvcheck.targets.protocol import Target

Log = Callable[[Case | Step], None]
"""Told of the case, and then of its steps, so that a crash can be placed."""


@dataclass(frozen=True)
class Setup:
    choice: TargetChoice
    log: Path
    timeout: float


@dataclass(frozen=True)
class Run:
    case: Case
    explain: bool = False

    def __call__(self, target: Target, log: Log) -> tuple[Case, Outcome]:
        log(self.case)
        return self.case, level_of(target).run(target, self.case, self.explain, log)


@dataclass(frozen=True)
class DrawAndRun:
    """Workers draw their own cases, since that builds a model."""

    recipe: Recipe
    seed: int
    index: int

    def __call__(self, target: Target, log: Log) -> tuple[Case, Outcome]:
        return Run(level_of(target).draw(target, self.recipe, SeededChoices(self.seed, self.index)))(target, log)


Job = Run | DrawAndRun


@dataclass(frozen=True)
class Died:
    status: int


def send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def received(stream: IO[bytes]) -> Iterator[Any]:
    """Until the stream ends, as it may in the middle of a message."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)
