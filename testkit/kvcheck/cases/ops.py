"""The operations of a case. Ranges are of positions, half-open, and None is an open end."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias, get_args


class Feed(NamedTuple):
    """Tokens for one sequence, or for several at once."""

    seqs: tuple[int, ...]
    tokens: tuple[int, ...]
    start: int | None = None
    """The first position. None continues the sequence."""


@dataclass(frozen=True)
class Decode:
    name: ClassVar[str] = "decode"
    feeds: tuple[Feed, ...]
    logits: Literal["all", "last", "none"] = "all"
    interleave: bool = False
    """Order the batch by turns instead of feed by feed. It has no effect if two feeds share a sequence."""


@dataclass(frozen=True)
class SeqRm:
    name: ClassVar[str] = "seq_rm"
    seq: int | None
    p0: int | None = None
    p1: int | None = None


@dataclass(frozen=True)
class SeqCp:
    name: ClassVar[str] = "seq_cp"
    src: int
    dst: int
    p0: int | None = None
    p1: int | None = None


@dataclass(frozen=True)
class SeqKeep:
    name: ClassVar[str] = "seq_keep"
    seq: int


@dataclass(frozen=True)
class SeqAdd:
    name: ClassVar[str] = "seq_add"
    seq: int
    delta: int
    p0: int | None = None
    p1: int | None = None


@dataclass(frozen=True)
class SeqDiv:
    name: ClassVar[str] = "seq_div"
    seq: int
    d: int
    p0: int | None = None
    p1: int | None = None


@dataclass(frozen=True)
class Clear:
    name: ClassVar[str] = "clear"


@dataclass(frozen=True)
class Save:
    name: ClassVar[str] = "save"
    seq: int | None
    slot: int = 0


@dataclass(frozen=True)
class Load:
    name: ClassVar[str] = "load"
    seq: int | None
    slot: int = 0
    cut: int = 0
    """Damage the snapshot first, by cutting this many bytes off its end."""


Op: TypeAlias = Decode | SeqRm | SeqCp | SeqKeep | SeqAdd | SeqDiv | Clear | Save | Load
OPS: dict[str, type[Op]] = {kind.name: kind for kind in get_args(Op)}


def seqs_named(op: Op) -> list[int]:
    if isinstance(op, Decode):
        return [seq for feed in op.feeds for seq in feed.seqs]
    return [seq for field in ("seq", "src", "dst") if (seq := getattr(op, field, None)) is not None]


def batch_order(op: Decode) -> list[tuple[int, int]]:
    """The batch's tokens, each as its feed's index and its index in that feed."""
    order = [(i, j) for i, feed in enumerate(op.feeds) for j in range(len(feed.tokens))]
    seqs = seqs_named(op)
    return sorted(order, key=lambda place: place[1]) if op.interleave and len(set(seqs)) == len(seqs) else order


def wants_logits(op: Decode, feed: int, index: int) -> bool:
    return op.logits == "all" or (op.logits == "last" and index == len(op.feeds[feed].tokens) - 1)
