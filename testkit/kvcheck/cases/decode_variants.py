"""Other ways to make a decode. They leave the memory as the plain one does."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import msgspec

from kvcheck.cases.decode import Decode
from kvcheck.cases.fields import read_value
from kvcheck.cases.operation import Batching, Extra

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31), "a whole number from 0"]


@dataclass(frozen=True)
class _Variant(Decode):
    def __str__(self) -> str:
        return self.name + super().__str__().removeprefix(Decode.name)

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return (cls.name,)

    def label(self) -> str:
        return self.name

    def mistake(self, made: Collection[str | None]) -> str | None:
        return 'takes no "image"' if self.image else super().mistake(made)

    def simpler(self) -> Iterator[Any]:
        yield Decode(self.feeds, self.logits, self.interleave)
        yield from super().simpler()

    def unbatched(self, batching: Batching) -> Iterator[Decode]:
        for piece in Decode(self.feeds, self.logits, self.interleave).unbatched(batching):
            yield replace(self, feeds=piece.feeds, logits=piece.logits, interleave=piece.interleave)


@dataclass(frozen=True)
class UnplacedDecode(_Variant):
    """The batch has no positions, so the engine continues each sequence."""

    name: ClassVar[str] = "decode_unplaced"

    def needs(self) -> set[Extra]:
        return {Extra.UNPLACED}

    def mistake(self, made: Collection[str | None]) -> str | None:
        if any(feed.start is not None for feed in self.feeds):
            return 'leaves the positions to the engine, so it takes no "start"'
        return super().mistake(made)


@dataclass(frozen=True)
class AbortedDecode(_Variant):
    """It is stopped midway. Then the engine is asked how far each sequence got, and is sent the rest."""

    name: ClassVar[str] = "decode_aborted"
    after: int = 0
    """How often the engine may ask whether to stop, before it is told to."""

    def wants_logits(self, feed: int, index: int) -> bool:
        return False

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        plain = super().from_json({key: value for key, value in data.items() if key != "after"})
        return replace(plain, after=read_value(data.get("after", 0), _Count, '"after"'))

    def __str__(self) -> str:
        return f"{super().__str__()} after={self.after}"

    def needs(self) -> set[Extra]:
        return {Extra.ABORT}

    def mistake(self, made: Collection[str | None]) -> str | None:
        return "takes one sequence for each token" if len(self.ids()) > len(self.feeds) else super().mistake(made)

    def size(self) -> tuple[int, int, int, int]:
        tokens, switches, numbers, odd = super().size()
        return tokens, switches, numbers + self.after, odd

    def simpler(self) -> Iterator[Any]:
        yield from super().simpler()
        yield from (replace(self, after=after) for after in (0, self.after // 2))
