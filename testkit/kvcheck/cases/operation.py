"""What an operation of any level can do. This is all that files, patterns, the shrinker and reports know of one."""

import dataclasses
import enum
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from kvcheck.cases.fields import read_fields


class Batching(enum.StrEnum):
    """The kinds of batch that a fault can need."""

    MULTI_SEQUENCE = "multi-sequence"
    MULTI_TOKEN = "multi-token"
    CONCURRENT = "concurrent"


class Extra(enum.StrEnum):
    """The calls that only some memories have."""

    PARTIAL = "partial snapshots"
    ON_DEVICE = "snapshots on the device"
    FILE = "state files"
    RELAY = "snapshots from other contexts"
    CORRUPTION = "check of corrupt snapshots"
    WIPE = "clear with data"
    ABORT = "aborted decodes"
    UNPLACED = "decodes without positions"


KINDS: dict[str, type["Operation"]] = {}
"""Every subclass, by its name in a case file."""


@dataclass(frozen=True)
class Operation:
    """The defaults suit an operation whose fields are numbers."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS.setdefault(cls.name, cls)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return read_fields(cls, data, cls.name)

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}

    def __str__(self) -> str:
        return " ".join((self.name, *(f"{k}={'all' if v is None else v}" for k, v in self.to_json().items())))

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        """Every value of `label`."""
        return (cls.name,)

    def label(self) -> str | None:
        """What a pattern calls it. None for one that every case has."""
        return self.name

    def answers_to(self) -> set[str | None]:
        """Its label, and any broader ones by which a pattern may also name it."""
        return {self.label()}

    def needs(self) -> set[Extra]:
        """What a target must have declared, to be sent it."""
        return set()

    def ids(self) -> list[int]:
        """The sequences that it names."""
        return [value for key, value in vars(self).items() if key in _ID_FIELDS and value is not None]

    def renamed(self, ids: Mapping[int, int]) -> Self:
        return replace(self, **{key: ids.get(value, value) for key, value in vars(self).items() if key in _ID_FIELDS})

    def makes(self) -> str | None:
        """Something that later operations may refer to."""
        return None

    def mistake(self, made: Collection[str | None]) -> str | None:
        """Why it cannot stand in a case, after operations that have made these."""
        return None

    def size(self) -> tuple[int, int, int, int]:
        """What shrinking lessens, weightiest first: tokens, switches, the size of numbers, and odd tokens."""
        return 0, 0, sum(abs(value) + 1 for value in vars(self).values() if type(value) is int), 0

    def simpler(self) -> Iterator[Self]:
        for field in dataclasses.fields(self):
            if type(value := getattr(self, field.name)) is int and field.name not in _ID_FIELDS:
                usual = () if field.default is dataclasses.MISSING else (field.default,)
                for new in (*usual, 1, value // 2, value - (1 if value > 0 else -1)):
                    yield replace(self, **{field.name: new})

    def unbatched(self, batching: Batching) -> Iterator["Operation"]:
        """The same work, without that kind of batch."""
        yield self


_ID_FIELDS = ("seq", "src", "dst")
