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
from kvcheck.generate.tours import Layout, Tour
from kvcheck.levels import level_of, option_names
from kvcheck.protocols.declarations import Reproducing, version_of
from kvcheck.protocols.memory import Target
from kvcheck.registry.choice import TargetChoice
from kvcheck.running.guard import Aside
from kvcheck.running.playing import Played, play
from kvcheck.workers.sources import loaded_files

Event = Case | Step | Aside | None
Log = Callable[[Event], None]
"""Told of the case, and then what a `Watcher` is told, so that a crash can be placed."""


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
        return self.case, level_of(target).run(target, self.case, explain=self.explain, watch=log)


@dataclass(frozen=True)
class DrawAndRun:
    """Workers draw their own cases, since that builds a model."""

    recipe: Recipe
    seed: int
    index: int

    def __call__(self, target: Target, log: Log) -> tuple[Case, Outcome]:
        return Run(level_of(target).draw(target, self.recipe, SeededChoices(self.seed, self.index)))(target, log)


@dataclass(frozen=True)
class LayOutAndRun:
    tour: Tour

    def __call__(self, target: Target, log: Log) -> tuple[Layout, Outcome]:
        layout = level_of(target).lay_out(target, self.tour)
        return layout, Run(layout.case)(target, log)[1] if layout.ends else Outcome()


@dataclass(frozen=True)
class Play:
    case: Case

    def __call__(self, target: Any, log: Log) -> tuple[Played, Outcome]:
        log(self.case)
        return play(target, self.case, log), Outcome()


@dataclass(frozen=True)
class WriteReproducer:
    """It may run the case again, and so may crash."""

    case: Case
    outcome: Outcome
    folder: Path

    def __call__(self, target: Target, log: Log) -> str:
        assert isinstance(target, Reproducing)
        log(self.case)
        return target.reproducer(self.case, self.outcome, self.folder)


@dataclass(frozen=True)
class AskVersion:
    def __call__(self, target: Target, log: Log) -> str:
        return version_of(target)


@dataclass(frozen=True)
class AskOptions:
    case: Case

    def __call__(self, target: Target, log: Log) -> list[str]:
        return option_names(target, self.case)


@dataclass(frozen=True)
class AskFiles:
    def __call__(self, target: Target, log: Log) -> list[str]:
        return loaded_files()


Job = Run | DrawAndRun | LayOutAndRun | Play | WriteReproducer | AskVersion | AskOptions | AskFiles


@dataclass(frozen=True)
class Exited:
    status: int


def send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def received(stream: IO[bytes]) -> Iterator[Any]:
    """Until the stream ends, as it may in the middle of a message."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def track(asides: list[Aside], event: Event) -> None:
    """Keep the list of those that are under way."""
    if isinstance(event, Aside):
        asides.append(event)
    elif event is None:
        asides.pop()
