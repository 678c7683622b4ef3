"""What a check is, and what it is shown."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from kvcheck.cases.operation import Operation
from kvcheck.cases.outcome import Failure, Kind, Occasion
from kvcheck.oracle.contract import Ruling
from kvcheck.oracle.history import Entry, History
from kvcheck.protocols.client import Answer
from kvcheck.protocols.memory import Capabilities
from kvcheck.protocols.promises import Event
from kvcheck.protocols.serving import Features
from kvengine import Refused
from kvengine.ext import Window


class Failed(Exception):
    def __init__(self, kind: Kind, message: str, details: str = "", **more: Any) -> None:
        self.failure = Failure(kind, message, details, **more)


@dataclass(frozen=True, kw_only=True)
class Call:
    """An operation that a memory has carried out or refused."""

    before: History
    op: Operation
    ruling: Ruling
    capabilities: Capabilities
    refusal: Refused | None
    result: Any


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A request to a server that has ended."""

    answer: Answer
    answers: Collection[Answer]
    """All of the case's so far, this one included."""
    features: Features
    events: Sequence[Event] = ()
    """The requests and actions so far, in order. Empty for a probe and a control, whose past is not all their own."""

    @property
    def fits(self) -> bool:
        return self.answer.query.length <= self.features.capacity


class Distance(NamedTuple):
    """Of a row of logits, or of one token's logprobs, from the oracle's."""

    error: float = 0
    tolerance: float = 0
    obstacle: str = ""
    """Why it could not be measured, or would mean nothing."""

    @property
    def is_wrong(self) -> bool:
        return self.error > self.tolerance

    def eased(self, leniency: float) -> "Distance":
        return self if leniency == 1 else self._replace(tolerance=self.tolerance * leniency)


class ComparedRow(NamedTuple):
    seq: int
    entry: Entry
    distance: Distance


class ComparedToken(NamedTuple):
    i: int
    """Its place in the completion."""
    distance: Distance
    scale: float = 1
    """The root mean square of its logits, to which the distance is relative."""
    wanted: tuple[float, ...] = ()
    """The exact oracle's highest logprobs."""


@dataclass(frozen=True, kw_only=True)
class Influence:
    """How far the logits of a model of one layer move when a token at the edge of its window is another."""

    window: Window | None
    """None for a layer that should see every token."""
    inside: float = 0
    outside: float = 0
    tolerance: float = 0
    obstacle: str = ""


class Check:
    """A clause of the contract. Each case gets a new one, which overrides the methods for what it wants to see.

    It raises `Failed` for a breach, with a `Kind` from its own file. It counts whatever it is shown.
    """

    name: ClassVar[str]
    sees_contents: ClassVar[bool] = False
    """Whether it can tell what the memory holds. A run in which no such check has judged is inconclusive."""
    lapses: ClassVar[Mapping[str, float]] = {}
    """The obstacles that are the target's doing, and how many a pass allows for each thing that was judged."""

    def __init__(self, occasions: Counter[Occasion]) -> None:
        self._occasions = occasions

    def count(self, n: int = 1, *, obstacle: str = "") -> None:
        """So many things were judged; or, with an `obstacle`, could not be."""
        self._occasions[Occasion(self.name, obstacle)] += n

    def on_call(self, call: Call) -> None:
        """A memory has answered an operation."""

    def on_rows(self, rows: Sequence[ComparedRow]) -> None:
        """The logits of a decode have been compared with the oracle's."""

    def on_second_look(self, row: ComparedRow) -> None:
        """A row has been compared with the target's own, by a route that should change no bit."""

    def on_bounds(self, history: History, bounds: Sequence[tuple[int, int]], *, after_refusal: bool) -> None:
        """A memory has told each sequence's lowest and highest position, if it can."""

    def on_reply(self, reply: Reply) -> None:
        """A request has ended."""

    def on_token(self, answer: Answer, index: int, token: ComparedToken) -> None:
        """A token of completion `index` has been compared with the oracle's."""

    def on_second_answer(self, answer: Answer, token: ComparedToken) -> None:
        """The first token of a hit has been compared with that of a fresh server, which reused nothing."""

    def on_influence(self, influence: Influence) -> None:
        """Self-replay has judged a case on a model with a window."""

    def on_counts(self, features: Features, counts: Mapping[str, int]) -> None:
        """At the end of a case, a server has told what it counted."""
