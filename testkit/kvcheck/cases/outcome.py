"""What running a case showed."""

import enum
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcheck.api_key import redacted
from kvcheck.cases.case import Case
from kvcheck.cases.operation import Operation
from kvcheck.errors import printable

KINDS_OF_FAILURE: dict[str, "Kind"] = {}


class Kind(str):
    """A way to fail, which a check declares. It equals its name, and `Kind.WRONG_LOGITS` is "wrong logits".

    effect      What the steps do, as the end of a sentence.
    expected    What should have happened, for an issue's text.
    assertion   Python that ends a server's reproducer. It has `client`, and the `failure` in its placeholders.
    signs       A reproducer has shown the failure if it fails, and prints one of these.
    for_control What a reproducer asserts of a case without the trigger, given that case's outcome.
    gist        The words that tell two faults of this kind apart, if any do.
    is_silent   Whether the memory just holds the wrong thing. One such fault can show as any of these kinds.
    is_fatal    Whether it ends the process, and so leaves no record of the case.
    has_program Whether a target's reproducer can show it.
    """

    def __init__(
        self,
        name: str,
        *,
        effect: str = "",
        expected: str = "Each step is carried out or refused, and returns.",
        assertion: str = "",
        signs: Callable[["Failure"], Sequence[str]] = lambda failure: ("FAULT", "AssertionError"),
        gist: Callable[["Failure"], str] = lambda failure: "",
        for_control: Callable[["Failure", "Outcome"], "Failure"] = lambda failure, outcome: failure,
        is_silent: bool = False,
        is_fatal: bool = False,
        has_program: bool = True,
    ) -> None:
        self.effect, self.for_control = effect or f"fails with {name}", for_control
        self.expected, self.assertion, self.signs, self.gist = expected, assertion, signs, gist
        self.is_silent, self.is_fatal, self.has_program = is_silent, is_fatal, has_program

    def __new__(cls, name: str, **traits: object) -> "Kind":
        kind = KINDS_OF_FAILURE[name] = super().__new__(cls, name)
        setattr(cls, name.upper().replace(" ", "_"), kind)
        return kind

    def __reduce__(self) -> tuple[object, ...]:
        return kind_named, (str(self),)


def kind_named(name: str) -> Kind:
    return KINDS_OF_FAILURE[name]


class Cause(enum.StrEnum):
    """The kind of edit to the history that gives the same wrong logits."""

    WRONG_STATE = "wrong state"
    WRONG_WINDOW = "wrong window"
    WRONG_SELECTION = "wrong selection"
    WRONG_ROTATION = "wrong rotation"
    EXTRA_TOKEN = "extra token"
    MISSING_TOKEN = "missing token"
    WRONG_CONTENTS = "wrong contents"
    WRONG_ROW = "wrong row"
    UNEXPLAINED = "unexplained"


class Status(enum.StrEnum):
    ACCEPTED = "accepted"
    REFUSED = "refused"
    NOT_SENT = "not sent"
    FAILED = "failed"


@dataclass(frozen=True)
class Step:
    op: Operation
    status: Status
    note: str = ""
    probe: bool = False
    """Whether it is one of the steps that follow the case's own."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    details: str = ""
    """A traceback, or what the engine wrote to stderr."""
    explanation: str = ""
    """For wrong logits: the fault in the history that gives the same logits, if one was looked for."""
    seq: int | None = None
    """For wrong logits and wrong bounds: the sequence."""
    pos: int | None = None
    """For wrong logits: the position of the first wrong row."""
    after_refusal: bool = False
    """Whether the step was rightly refused, and it is what the refusal left behind that is wrong."""
    request: str | None = None
    """For a server: the request that got the wrong answer."""
    allowed: float = 0
    """How far the row, or a logprob of that request, may be off; or how many tokens the request may or must reuse."""
    error: float | None = None
    """For a wrong row or logprob: how far it is off."""
    cause: Cause | None = None
    """That of the `explanation`."""
    flaky: bool = False
    """Whether it is a crash that did not come again in a fresh process."""
    leaks: bool = False
    """Whether a request was answered from another's content."""
    patch: tuple[int, int] | None = None
    """For a wrong row of an image, whose patches share a position: its row and column there."""
    oracle: Mapping[tuple[int, ...], tuple[float, ...]] = field(default_factory=dict)
    """For a wrong logprob: the text before it, and the oracle's highest logprobs there."""
    is_slip: bool = False
    """Whether it is an exception that kvcheck's own code ran into, and did not mean to raise."""
    by_own_route: bool = False
    """For wrong logits: whether the target itself was the judge, with the same type of cache."""

    def __post_init__(self) -> None:
        for name in ("message", "details"):
            object.__setattr__(self, name, printable(redacted(getattr(self, name))))

    @property
    def ratio(self) -> float:
        """How many times the tolerance its error is, or 0 if it has none."""
        return self.error / self.allowed if self.error and self.allowed else 0


class Extremes(NamedTuple):
    """The most of each at a decode whose logits were compared."""

    position: int = 0
    length: int = 0
    """Of a sequence, in tokens."""
    batch: int = 0
    sequences: int = 0
    """Those that held tokens at once; for a server, the completions that were open."""
    id: int = 0
    shifts: int = 0
    """Of one sequence."""
    steps: int = 0
    """In one context."""

    def __or__(self, other: "Extremes") -> "Extremes":
        return Extremes(*map(max, self, other))


@dataclass(frozen=True)
class Tally:
    n_ops: int = 0
    """Operations sent to the target and judged, probes included."""
    n_decodes: int = 0
    """Those of them whose logits were compared."""
    n_near_ties: int = 0
    """Rows of logits left out, because rounding could have changed the choice of experts."""
    error: float = 0.0
    tolerance: float = 0.0
    """With `error`, of the row that came nearest to its tolerance."""
    extremes: Extremes = field(default_factory=Extremes)

    @property
    def ratio(self) -> float:
        return self.error / self.tolerance if self.tolerance else 0.0

    def __add__(self, other: "Tally") -> "Tally":
        worst = other if other.ratio > self.ratio or not self.tolerance else self
        return Tally(
            n_ops=self.n_ops + other.n_ops,
            n_decodes=self.n_decodes + other.n_decodes,
            n_near_ties=self.n_near_ties + other.n_near_ties,
            error=worst.error,
            tolerance=worst.tolerance,
            extremes=self.extremes | other.extremes,
        )


class Occasion(NamedTuple):
    """Something that came before a check."""

    check: str
    obstacle: str = ""
    """Why the check could not judge it, if it could not."""


class Served(NamedTuple):
    """What became of a request."""

    id: str
    n_prompt: int
    reused: int | None
    n_generated: int
    ended_at: int | None
    """The index of the step."""
    is_plain: bool = False
    """Whether it is one of the case's own, and ran alone and to its end."""
    n_ideal: int = 0
    """How many tokens a perfect cache would have reused."""
    source: str = ""
    """The request that it would have taken them from."""


@dataclass(frozen=True)
class Outcome:
    steps: tuple[Step, ...] = ()
    """If there is a failure, it is in the last. None were run if the context could not be opened."""
    failure: Failure | None = None
    tally: Tally = Tally()
    reached: frozenset[str] = frozenset()
    """Which of the states that matter the memory has been in."""
    unsupported: str | None = None
    """Why the target could not run the case at all."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """For a server: how often each of `reached` came about."""
    served: tuple[Served, ...] = ()
    other_arithmetic: tuple[str, ...] | None = None
    """If self-replay judged because the target computes the model differently: the settings that are the cause."""
    instead: Case | None = None
    """What the target was running on the side, for the oracle, when it crashed or hung."""
    checks: Counter[Occasion] = field(default_factory=Counter)
    cache_on: tuple[str, ...] = ()
    """The devices that held the cache, if the target runs on one and tells."""

    def reused_by(self, request: str | None) -> int:
        return next((each.reused or 0 for each in self.served if each.id == request), 0)

    @property
    def sent(self) -> tuple[Step, ...]:
        """The steps that reached the target, probes included."""
        return tuple(step for step in self.steps if step.status is not Status.NOT_SENT)
