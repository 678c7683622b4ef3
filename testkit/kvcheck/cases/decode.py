"""The operation that feeds tokens, and returns logits."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from kvcheck.cases.compact import id_range
from kvcheck.cases.fields import Flag, Number, NumberOrNull, Table, read_fields, read_table, read_value
from kvcheck.cases.image import Image
from kvcheck.cases.operation import Batching, Operation
from kvcheck.errors import CaseError

_Tokens = Annotated[tuple[Number, ...], msgspec.Meta(min_length=1), "a list of one or more whole numbers of 32 bits"]
Logits = Annotated[
    Literal["all", "last", "none"] | tuple[Annotated[int, msgspec.Meta(ge=0)], ...],
    '"all", "last", "none" or a list of indices',
]
_MOST_SINGLY = 512
"""Of a longer prompt, only the end is ever sent token by token: each step costs as much as the sequence is long."""


class Feed(NamedTuple):
    """Tokens for one sequence, or for several at once."""

    seqs: tuple[int, ...]
    tokens: tuple[int, ...]
    start: int | None = None
    """The first position. None continues the sequence."""

    def positions(self, next_pos: int, image: Image | None = None) -> Sequence[int]:
        """Given the position that follows the sequence's highest."""
        start = max(next_pos - bool(image and image.first), 0) if self.start is None else self.start
        return [start] * len(self.tokens) if image else range(start, start + len(self.tokens))


@dataclass(frozen=True)
class _Typed:
    tokens: Table
    start: Table = field(default_factory=dict)
    logits: Any = "all"
    interleave: Flag = False
    image: Table = field(default_factory=dict)


@dataclass(frozen=True)
class Decode(Operation):
    name: ClassVar[str] = "decode"
    feeds: tuple[Feed, ...]
    logits: Logits = "all"
    """The tokens of each feed that get a row: a word, or their indices in the feed."""
    interleave: bool = False
    """Order the batch by turns instead of feed by feed. It has no effect if two feeds share a sequence."""
    image: Image | None = field(default=None, kw_only=True)
    """With one, each feed's tokens are patches of such an image, row by row."""

    def order(self) -> list[tuple[int, int]]:
        """The batch's tokens, each as its feed's index and its index in that feed."""
        order = [(i, j) for i, feed in enumerate(self.feeds) for j in range(len(feed.tokens))]
        return sorted(order, key=lambda place: place[1]) if self.interleave and self._disjoint() else order

    def wants_logits(self, feed: int, index: int) -> bool:
        if isinstance(self.logits, tuple):
            return index in self.logits
        return self.logits == "all" or (self.logits == "last" and index == len(self.feeds[feed].tokens) - 1)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        typed = read_fields(_Typed, data, cls.name)
        starts, feeds = read_table(typed.start, '"start"', typed.tokens), []
        for key, tokens in typed.tokens.items():
            try:
                seqs = tuple(dict.fromkeys(read_value(int(seq), Number, "") for seq in key.split(",")))
            except ValueError:
                raise CaseError(f'the keys of "tokens" are sequence ids, as in "0" or "0,1", not {key!r}') from None
            start = read_value(starts.get(key), NumberOrNull, '"start"')
            feeds.append(Feed(seqs, read_value(tokens, _Tokens, f"the tokens of sequence {key}"), start))
        image = read_fields(Image, typed.image, '"image"') if typed.image else None
        logits = read_value(typed.logits.lower() if isinstance(typed.logits, str) else typed.logits, Logits, '"logits"')
        return cls(tuple(feeds), logits or "none", typed.interleave, image=image)

    def to_json(self) -> dict[str, Any]:
        feeds = {",".join(map(str, feed.seqs)): feed for feed in self.feeds}
        starts = {key: feed.start for key, feed in feeds.items() if feed.start is not None}
        data = {"tokens": {key: list(feed.tokens) for key, feed in feeds.items()}, "start": starts, **super().to_json()}
        data["image"] = self.image and {key: value for key, value in vars(self.image).items() if value}
        return {key: value for key, value in data.items() if value and key != "feeds"}

    def __str__(self) -> str:
        feeds = []
        for seqs, tokens, start in self.feeds:
            shown = list(tokens) if len(tokens) <= 6 else f"{len(tokens)} tokens"
            feed = f"seq={id_range(','.join(map(str, seqs)))} {shown}"
            feeds.append(feed if start is None else f"{feed} from {start}")
        words = f"decode {'; '.join(feeds)}"
        if self.image:
            words += f", as {self.image}"
        if self.interleave:
            words += " interleaved"
        if self.logits != "all":
            words += f" logits={list(self.logits) if isinstance(self.logits, tuple) else self.logits}"
        return words

    @classmethod
    def labels(cls) -> tuple[str, ...]:
        return "shared decode", "image"

    def label(self) -> str | None:
        if self.image:
            return "image"
        return self.labels()[0] if any(len(feed.seqs) > 1 for feed in self.feeds) else None

    def ids(self) -> list[int]:
        return [seq for feed in self.feeds for seq in feed.seqs]

    def renamed(self, ids: Mapping[int, int]) -> Self:
        feeds = (feed._replace(seqs=tuple(sorted({ids.get(seq, seq) for seq in feed.seqs}))) for feed in self.feeds)
        return replace(self, feeds=tuple(feeds))

    def mistake(self, made: Collection[str | None]) -> str | None:
        distinct = 0 < len({feed.seqs for feed in self.feeds}) == len(self.feeds)
        return None if distinct else 'needs one or more keys in "tokens", each for different sequences'

    def size(self) -> tuple[int, int, int, int]:
        return (
            sum(len(feed.tokens) * len(feed.seqs) + (feed.start is not None) for feed in self.feeds),
            (self.logits != "all" or self.interleave) + bool(self.image) + bool(self.image and self.image.first),
            sum(self.ids()) + sum(abs(feed.start or 0) for feed in self.feeds),
            sum(token != i for feed in self.feeds for i, token in enumerate(feed.tokens, 1)),
        )

    def simpler(self) -> Iterator[Self]:
        yield replace(self, logits="all", interleave=False)
        if self.image:
            yield from (replace(self, image=image) for image in (None, Image(self.image.columns)))
        counting = (feed._replace(tokens=tuple(range(1, len(feed.tokens) + 1))) for feed in self.feeds)
        yield replace(self, feeds=tuple(counting))

    def unbatched(self, batching: Batching) -> Iterator["Decode"]:
        if batching is Batching.MULTI_SEQUENCE:
            yield from (Decode((feed,), self.logits, image=self.image) for feed in self.feeds)
        elif not self._disjoint() and len(self.feeds) > 1:
            yield from (one for each in self.unbatched(Batching.MULTI_SEQUENCE) for one in each.unbatched(batching))
        elif len(self.feeds) == 1 and len((feed := self.feeds[0]).tokens) > _MOST_SINGLY and not self.image:
            head, tail = feed._replace(tokens=feed.tokens[:-32]), Feed(feed.seqs, feed.tokens[-32:])
            yield Decode((head,), "none")
            yield from Decode((tail,), "all" if isinstance(self.logits, tuple) else self.logits).unbatched(batching)
        else:
            for j in range(max(len(feed.tokens) for feed in self.feeds)):
                going = [(i, feed) for i, feed in enumerate(self.feeds) if j < len(feed.tokens)]
                feeds = tuple(Feed(feed.seqs, feed.tokens[j : j + 1], None if j else feed.start) for _, feed in going)
                image = self.image and replace(self.image, first=self.image.first + j)
                yield Decode(feeds, "all" if any(self.wants_logits(i, j) for i, _ in going) else "none", image=image)

    def _disjoint(self) -> bool:
        return len(set(self.ids())) == len(self.ids())
