"""The operations of the serving level. Requests between two waits run together."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import msgspec

from kvcheck.cases.fields import Flag, Text
from kvcheck.cases.operation import Operation

Count = Annotated[int, msgspec.Meta(ge=0, le=100_000), "a whole number from 0 to 100,000"]
Positive = Annotated[int, msgspec.Meta(ge=1, le=100_000), "a whole number from 1 to 100,000"]
Few = Annotated[int, msgspec.Meta(ge=1, le=64), "a whole number from 1 to 64"]
CountOrNull = Annotated[Count | None, "a whole number from 0 to 100,000, or null"]
TextOrNull = Annotated[str | None, "text or null"]
Tokens = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], "a list of token ids"]
Images = Annotated[tuple[tuple[Count, Positive, Count], ...], "a list of [start, length, picture], all whole numbers"]


@dataclass(frozen=True)
class ServingOp(Operation):
    """Its fields are the arguments of the method of its name: the server's for an action, else the client's."""

    def ids(self) -> list[int]:
        return [slot] if (slot := getattr(self, "slot", None)) is not None else []

    def renamed(self, ids: Mapping[int, int]) -> Self:
        changes: dict[str, Any] = {key: ids.get(value, value) for key, value in vars(self).items() if key == "slot"}
        return replace(self, **changes)

    def call(self) -> str:
        """As a reproducer writes it."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.to_json().items())
        return f"{'server' if isinstance(self, Action) else 'client'}.{self.name}({arguments})"


@dataclass(frozen=True)
class Request(ServingOp):
    name: ClassVar[str] = "request"
    EXTRAS: ClassVar[Mapping[str, Any]] = {
        "n": 1,
        "seed": None,
        "salt": None,
        "slot": None,
        "cache": True,
        "adapter": None,
        "priority": 0,
        "images": (),
    }
    """The fields that not every server takes, with their defaults."""

    id: Text
    prompt: Tokens = ()
    max_tokens: Positive = 1
    after: TextOrNull = None
    """Wait for this request, and put its prompt and first completion before the prompt, as a chat does."""
    drop: Count = 0
    """Leave this many tokens off the end of those."""
    n: Few = 1
    """How many completions."""
    seed: CountOrNull = None
    """Sample with this seed. None takes the likeliest token."""
    salt: TextOrNull = None
    slot: CountOrNull = None
    cache: Flag = True
    """Whether it may reuse anything."""
    adapter: TextOrNull = None
    priority: Count = 0
    """The lowest goes first."""
    images: Images = ()
    """Each stands in for some of the prompt's tokens. One that the prompt ends in, or before, is left out."""
    novel: Count = 0
    """Put this many random tokens first, which are others in every run."""

    def __str__(self) -> str:
        fields = self.to_json()
        tokens = list(self.prompt) if len(self.prompt) <= 6 else f"{len(self.prompt)} tokens"
        more = (f"{name}={value}" for name, value in fields.items() if name not in ("id", "prompt"))
        return " ".join((self.name, self.id, str(tokens), *more))

    def extras(self) -> list[str]:
        return [name for name, usual in self.EXTRAS.items() if getattr(self, name) != usual]

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        with_a_field = ("uncached request", "adapted request", "request with an image", "sampled request")
        return "forked request", "bare continuation", *with_a_field

    def label(self) -> str | None:
        """One with several completions, and one that adds nothing to an earlier completion."""
        return self.labels()[0] if self.n > 1 else None if self.prompt or self.drop else self.labels()[1]

    def answers_to(self) -> set[str | None]:
        has = (not self.cache, self.adapter is not None, bool(self.images), self.seed is not None)
        return {self.label(), *itertools.compress(self.labels()[2:], has)}

    def makes(self) -> str:
        return f"request {self.id}"

    def mistake(self, made: Collection[str | None]) -> str | None:
        if self.makes() in made:
            return f"uses the id {self.id!r} a second time"
        if any(one[0] + one[1] > other[0] for one, other in itertools.pairwise(self.images)):
            return "has images that overlap, or are out of order"
        if self.after is not None:
            return (
                None if f"request {self.after}" in made else f"comes after {self.after!r}, which is no earlier request"
            )
        return 'has "drop" without "after"' if self.drop else None if self.prompt else 'needs a "prompt" or "after"'

    def size(self) -> tuple[int, int, int, int]:
        numbers = self.drop + self.n + (self.slot or 0) + self.priority + len(self.images)
        return len(self.prompt) + self.max_tokens, len(self.extras()), numbers, sum(self.id.encode())

    def simpler(self) -> Iterator[Self]:
        changes: list[dict[str, Any]] = [{name: self.EXTRAS[name]} for name in self.extras()]
        changes += [{"max_tokens": n} for n in (1, self.max_tokens // 2, self.max_tokens - 1) if n]
        changes += [{"prompt": self.prompt[:n]} for n in (1, len(self.prompt) // 2, -1)]
        changes += [{"images": self.images[:i] + self.images[i + 1 :]} for i in range(len(self.images))]
        return (replace(self, **change) for change in (*changes, {"drop": 0}, {"n": min(self.n, 2)}))


@dataclass(frozen=True)
class Wait(ServingOp):
    name: ClassVar[str] = "wait"
    steps: CountOrNull = None
    """Only for this many of the server's steps. None waits until every request has ended."""

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return ()

    def label(self) -> None:
        return None


@dataclass(frozen=True)
class Abort(ServingOp):
    name: ClassVar[str] = "abort"
    id: Text
    after_tokens: Count = 0

    def mistake(self, made: Collection[str | None]) -> str | None:
        return None if f"request {self.id}" in made else f"aborts {self.id!r}, which is no earlier request"


@dataclass(frozen=True)
class Action(ServingOp):
    """What a server offers besides completions."""


@dataclass(frozen=True)
class SaveSlot(Action):
    name: ClassVar[str] = "save_slot"
    slot: Count
    file: Count

    def makes(self) -> str:
        return f"file {self.file}"


@dataclass(frozen=True)
class RestoreSlot(Action):
    name: ClassVar[str] = "restore_slot"
    slot: Count
    file: Count

    def mistake(self, made: Collection[str | None]) -> str | None:
        return None if f"file {self.file}" in made else f"restores file {self.file}, which no earlier step saves"


@dataclass(frozen=True)
class EraseSlot(Action):
    name: ClassVar[str] = "erase_slot"
    slot: Count


@dataclass(frozen=True)
class Reset(Action):
    """Empty the prefix cache."""

    name: ClassVar[str] = "reset"


def in_turn(ops: tuple[Operation, ...]) -> tuple[Operation, ...]:
    """With a wait wherever a request or an action would meet an open request."""
    serial: list[Operation] = []
    is_open = False
    for op in ops:
        if is_open and isinstance(op, Request | Action):
            serial.append(Wait())
        is_open = isinstance(op, Request) or (is_open and not isinstance(op, Action) and op != Wait())
        serial.append(op)
    return tuple(serial)


def may_race(ops: Sequence[Operation]) -> bool:
    """Whether a server that runs by itself may take them in another order each time."""
    has_a_race = any(isinstance(op, Abort) or (isinstance(op, Request) and op.n > 1) for op in ops)
    return has_a_race or in_turn(tuple(ops)) != tuple(ops)


def has_images(ops: Iterable[Operation]) -> bool:
    return any(isinstance(op, Request) and op.images for op in ops)
