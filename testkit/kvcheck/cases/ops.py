"""The operations of the memory level. Ranges are of positions, half-open, and None is an open end."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self, TypeAlias, get_args

import msgspec

from kvcheck.cases.case import OPTION_NAMES, ContextOptions
from kvcheck.cases.decode import Decode
from kvcheck.cases.decode_variants import AbortedDecode, UnplacedDecode
from kvcheck.cases.fields import Flag, Number, NumberOrNull, Table, read_table
from kvcheck.cases.operation import Extra, Operation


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
    data: Flag = False
    """Have the memory overwrite what it held, too."""

    def needs(self) -> set[Extra]:
        return {Extra.WIPE} if self.data else set()

    def size(self) -> tuple[int, int, int, int]:
        return 0, self.data, 0, 0

    def simpler(self) -> Iterator[Self]:
        yield replace(self, data=False)


@dataclass(frozen=True)
class _OnSlot(_OneOrAll):
    slot: Number = 0

    def to_json(self) -> dict[str, Any]:
        return {"seq": self.seq, "slot": self.slot, **super().to_json()}


_FORMS = {"partial": Extra.PARTIAL, "device": Extra.ON_DEVICE, "file": Extra.FILE}


@dataclass(frozen=True)
class Save(_OnSlot):
    name: ClassVar[str] = "save"
    partial: Flag = False
    """Only the windows and the recurrent state. Loading it takes a sequence that has grown since back to here."""
    device: Flag = False
    """The data stays where it is computed, until the next such save of this sequence."""
    file: Flag = False

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return *super().labels(), *(f"{form} save" for form in _FORMS)

    def label(self) -> str:
        return next((f"{form} save" for form in self._forms()), super().label())

    def answers_to(self) -> set[str | None]:
        return {super().label(), *(f"{form} save" for form in self._forms())}

    def needs(self) -> set[Extra]:
        return {_FORMS[form] for form in self._forms()}

    def makes(self) -> str:
        return f"slot {self.slot}"

    def mistake(self, made: Collection[str | None]) -> str | None:
        if (self.partial or self.device) and (self.seq is None or self.file):
            return "is partial or on the device, so it needs one sequence, and cannot go to a file"
        return None

    def size(self) -> tuple[int, int, int, int]:
        return 0, len(self._forms()), *super().size()[2:]

    def simpler(self) -> Iterator[Self]:
        yield from (replace(self, partial=False), replace(self, device=False, file=False), *super().simpler())

    def _forms(self) -> list[str]:
        return [form for form in _FORMS if getattr(self, form)]


@dataclass(frozen=True)
class Load(_OnSlot):
    """By the call that matches the slot's save. The other fields damage the snapshot first."""

    name: ClassVar[str] = "load"
    cut: Annotated[int, msgspec.Meta(ge=0, lt=2**31), "a number of bytes"] = 0
    """Take this many bytes off its end."""
    flip: Annotated[Number | None, "the index of a byte, or null"] = None
    """Flip the lowest bit of this byte. The index wraps around, so -1 is the last."""
    pad: Annotated[int, msgspec.Meta(ge=0, le=2**16), "a number of bytes, up to 65,536"] = 0
    """Append this many zero bytes."""

    @property
    def damages(self) -> bool:
        return bool(self.cut or self.pad or self.flip is not None)

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return *super().labels(), "damaged load", "flipped load", "padded load"

    def label(self) -> str:
        if self.flip is not None:
            return "flipped load"
        return "padded load" if self.pad else "damaged load" if self.cut else super().label()

    def answers_to(self) -> set[str | None]:
        """A padded snapshot that is accepted is loaded like any other."""
        if not self.damages:
            return {self.label()}
        return {self.label(), "damaged load", *([super().label()] if self.pad else [])}

    def needs(self) -> set[Extra]:
        return {Extra.CORRUPTION} if self.pad or self.flip is not None else set()

    def mistake(self, made: Collection[str | None]) -> str | None:
        if self.cut and self.pad:
            return "can cut a snapshot or pad it, but not both"
        return _unsaved(self.slot, made)


@dataclass(frozen=True)
class Relay(Operation):
    """Load a snapshot into a fresh context that has other options, and replace it with one that is saved from there."""

    name: ClassVar[str] = "relay"
    slot: Number = 0
    context: Table = field(default_factory=dict, hash=False)
    """The options that differ from the case's."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        relay = super().from_json(data)
        ContextOptions(**(options := read_table(relay.context, '"context"', OPTION_NAMES)))
        return replace(relay, context=options)

    def __str__(self) -> str:
        return " ".join((f"relay slot={self.slot}", *(f"{name}={value}" for name, value in self.context.items())))

    def needs(self) -> set[Extra]:
        return {Extra.RELAY}

    def mistake(self, made: Collection[str | None]) -> str | None:
        return _unsaved(self.slot, made)

    def size(self) -> tuple[int, int, int, int]:
        return 0, len(self.context), *super().size()[2:]

    def simpler(self) -> Iterator[Self]:
        for name in self.context:
            yield replace(self, context={key: value for key, value in self.context.items() if key != name})


def _unsaved(slot: int, made: Collection[str | None]) -> str | None:
    return None if f"slot {slot}" in made else f"loads slot {slot}, which no earlier step saves"


Shift: TypeAlias = SeqAdd | SeqDiv
"""Gives tokens other positions."""
RangeEdit: TypeAlias = SeqRm | SeqCp | Shift
_Basic: TypeAlias = Decode | SeqRm | SeqCp | SeqKeep | Shift | Clear | Save | Load
Op: TypeAlias = _Basic | Relay | AbortedDecode | UnplacedDecode
OPS = tuple(kind.name for kind in get_args(_Basic))
"""Those that are methods of a session."""
FURTHER_OPS = (Relay.name, AbortedDecode.name, UnplacedDecode.name)
