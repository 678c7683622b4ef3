"""The operations of the memory level. Ranges are of positions, half-open, and None is an open end."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias, get_args

import msgspec

from kvcheck.cases.decode import Decode
from kvcheck.cases.fields import Number, NumberOrNull
from kvcheck.cases.operation import Operation


@dataclass(frozen=True)
class _OneOrAll(Operation):
    seq: NumberOrNull

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return cls.name, f"{cls.name} all"

    def label(self) -> str:
        return self.labels()[self.seq is None]


@dataclass(frozen=True)
class SeqRm(_OneOrAll):
    name: ClassVar[str] = "seq_rm"
    p0: NumberOrNull = None
    p1: NumberOrNull = None


@dataclass(frozen=True)
class SeqCp(Operation):
    name: ClassVar[str] = "seq_cp"
    src: Number
    dst: Number
    p0: NumberOrNull = None
    p1: NumberOrNull = None


@dataclass(frozen=True)
class SeqKeep(Operation):
    name: ClassVar[str] = "seq_keep"
    seq: Number


@dataclass(frozen=True)
class SeqAdd(Operation):
    name: ClassVar[str] = "seq_add"
    seq: Number
    delta: Number
    p0: NumberOrNull = None
    p1: NumberOrNull = None


@dataclass(frozen=True)
class SeqDiv(Operation):
    name: ClassVar[str] = "seq_div"
    seq: Number
    d: Number
    p0: NumberOrNull = None
    p1: NumberOrNull = None


@dataclass(frozen=True)
class Clear(Operation):
    name: ClassVar[str] = "clear"


@dataclass(frozen=True)
class _OnSlot(_OneOrAll):
    slot: Number = 0

    def to_json(self) -> dict[str, Any]:
        return {"seq": self.seq, "slot": self.slot, **super().to_json()}


@dataclass(frozen=True)
class Save(_OnSlot):
    name: ClassVar[str] = "save"

    def makes(self) -> str:
        return f"slot {self.slot}"


@dataclass(frozen=True)
class Load(_OnSlot):
    name: ClassVar[str] = "load"
    cut: Annotated[int, msgspec.Meta(ge=0, lt=2**31), "a number of bytes"] = 0
    """Damage the snapshot first, by cutting this many bytes off its end."""

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return *super().labels(), "damaged load"

    def label(self) -> str:
        return self.labels()[-1] if self.cut else super().label()

    def mistake(self, made: Collection[str | None]) -> str | None:
        return None if f"slot {self.slot}" in made else f"loads slot {self.slot}, which no earlier step saves"


Shift: TypeAlias = SeqAdd | SeqDiv
"""Gives tokens other positions."""
RangeEdit: TypeAlias = SeqRm | SeqCp | Shift
Op: TypeAlias = Decode | SeqRm | SeqCp | SeqKeep | Shift | Clear | Save | Load
OPS = tuple(kind.name for kind in get_args(Op))
