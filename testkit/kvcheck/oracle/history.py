"""A memory too simple to be wrong: a sequence is a list of (record, position), and operations only edit lists."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvcheck.cases.case import ContextOptions
from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.image import Image
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Clear, Load, Relay, Save, SeqAdd, SeqCp, SeqDiv, SeqKeep, SeqRm
from kvcheck.models.protocol import AnyModel
from kvengine.ext import HostArray, Window


class Index(NamedTuple):
    """What a token gave an indexer, unrotated."""

    query: HostArray
    key: HostArray
    weights: HostArray


@dataclass(eq=False, slots=True)
class Record:
    """A decoded token. What it leaves behind is filled in once, by the reference, and never changes."""

    token: int
    depth: int
    """How many tokens its recurrent state has taken in."""
    keys: dict[int, HostArray] = field(default_factory=dict)
    """Unrotated, by layer."""
    values: dict[int, HostArray] = field(default_factory=dict)
    states: dict[tuple[int, str], HostArray] = field(default_factory=dict)
    margin: float = float("inf")
    """How near it, or any token that it saw, came to a jump such as a change of experts."""
    indexes: dict[int, Index] = field(default_factory=dict)
    place: tuple[int, int] | None = None
    """Its row and column, if it is a patch of an image."""


class Entry(NamedTuple):
    record: Record
    pos: int


def columns(entries: Collection[Entry]) -> tuple[list[int], list[int], list[tuple[int, int] | None]]:
    """Their tokens, positions and places."""
    return [r.token for r, _ in entries], [pos for _, pos in entries], [r.place for r, _ in entries]


@dataclass(frozen=True)
class Sequence:
    entries: tuple[Entry, ...] = ()
    rewindable: int = 0
    """How many decoded tokens a recurrent state must be able to go back by."""
    n_shifts: int = 0
    """How often its keys have been re-rounded."""
    peak: int = 0
    """The highest position that it has had."""

    @property
    def next_pos(self) -> int:
        return self.entries[-1].pos + 1 if self.entries else 0

    def where(self, keep: Callable[[int], bool]) -> "Sequence":
        entries = tuple(entry for entry in self.entries if keep(entry.pos))
        if not entries:
            return Sequence()
        rewound = self.entries[-1].record.depth - entries[-1].record.depth
        return replace(self, entries=entries, rewindable=max(self.rewindable - rewound, 0))

    def moved(self, p0: int | None, p1: int | None, move: Callable[[int], int]) -> "Sequence":
        entries = tuple(Entry(record, move(pos) if within(pos, p0, p1) else pos) for record, pos in self.entries)
        if entries == self.entries:
            return self
        return replace(self, entries=entries, n_shifts=self.n_shifts + 1, peak=max(self.peak, entries[-1].pos))

    def in_view(self, window: Window) -> tuple[Entry, ...]:
        """What the next token will see through this window."""
        query = self.next_pos
        return self.entries[bisect_left(self.entries, True, key=lambda entry: sees(window, query, entry.pos)) :]


def within(pos: int, p0: int | None, p1: int | None) -> bool:
    return (p0 is None or p0 <= pos) and (p1 is None or pos < p1)


def sees(window: Window, query: int, key: int) -> bool:
    return query // window.size == key // window.size if window.chunked else query - key < window.size


class Origin(NamedTuple):
    """How a snapshot was saved, and in what context."""

    save: Save
    options: ContextOptions


@dataclass(frozen=True)
class History:
    model: AnyModel
    options: ContextOptions
    seqs: tuple[Sequence, ...]
    slots: Mapping[int, Sequence | tuple[Sequence, ...]]
    """The snapshots: of one sequence, or of all."""
    origins: Mapping[int, Origin] = field(default_factory=dict)
    """By slot."""

    @classmethod
    def empty(cls, model: AnyModel, options: ContextOptions) -> "History":
        return cls(model, options, (Sequence(),) * options.n_seq_max, {})

    def live(self) -> list[int]:
        return [seq for seq, sequence in enumerate(self.seqs) if sequence.entries]

    def after(self, op: Operation) -> "History":
        """The history once a valid operation has been accepted."""
        seqs = list(self.seqs)
        match op:
            case Decode(feeds):
                history = self
                for feed in feeds:
                    history = history.fed(feed, op.image)
                return history
            case SeqRm(seq, p0, p1):
                for each in range(len(seqs)) if seq is None else [seq]:
                    seqs[each] = seqs[each].where(lambda pos: not within(pos, p0, p1))
            case SeqCp(src, dst, p0, p1):
                seqs[dst] = seqs[src].where(lambda pos: within(pos, p0, p1))
            case SeqKeep(seq):
                seqs = [sequence if each == seq else Sequence() for each, sequence in enumerate(seqs)]
            case SeqAdd(seq, delta, p0, p1):
                seqs[seq] = seqs[seq].moved(p0, p1, lambda pos: pos + delta)
            case SeqDiv(seq, d, p0, p1):
                seqs[seq] = seqs[seq].moved(p0, p1, lambda pos: pos // d)
            case Clear():
                seqs = [Sequence()] * len(seqs)
            case Save():
                return self._saved(op)
            case Load(seq, slot):
                snapshot = self.slots[slot]
                if op.flip is not None:  # there is no telling what it holds, so the destination is emptied again
                    return self.after(SeqRm(seq))
                if isinstance(snapshot, tuple):
                    seqs = [*snapshot, *[Sequence()] * len(seqs)][: len(seqs)]
                elif seq is not None and self.origins[slot].save.partial:  # it keeps most of its own keys
                    seqs[seq] = replace(snapshot, n_shifts=max(snapshot.n_shifts, seqs[seq].n_shifts))
                elif seq is not None:
                    seqs[seq] = snapshot
                depth = self.options.n_rollback
                seqs = [replace(each, rewindable=depth) if each.rewindable > depth else each for each in seqs]
            case Relay():
                other, load, save = self.detour(op)
                other = other.after(load).after(save)
                return replace(self, slots=other.slots, origins=other.origins)
        return replace(self, seqs=tuple(seqs))

    def detour(self, op: Relay) -> tuple["History", Load, Save]:
        """The other context, and the two operations that a relay makes there."""
        options, save = replace(self.options, **op.context), self.origins[op.slot].save
        seq = None if save.seq is None else options.n_seq_max - 1
        other = replace(self, options=options, seqs=(Sequence(),) * options.n_seq_max)
        return other, Load(seq, op.slot), replace(save, seq=seq)

    def _saved(self, op: Save) -> "History":
        saves = {slot: origin.save for slot, origin in self.origins.items()}
        lost = [slot for slot, save in saves.items() if op.device and save.device and save.seq == op.seq]
        slots = {slot: snapshot for slot, snapshot in self.slots.items() if slot not in lost}
        slots[op.slot] = self.seqs if op.seq is None else self.seqs[op.seq]
        return replace(self, slots=slots, origins={**self.origins, op.slot: Origin(op, self.options)})

    def fed(self, feed: Feed, image: Image | None = None) -> "History":
        """With a new record for each token. Sequences that were the same get the same records."""
        seqs = list(self.seqs)
        added: dict[tuple[Entry, ...], tuple[Entry, ...]] = {}
        for seq in feed.seqs:
            old = seqs[seq]
            if (past := old.entries if len(feed.seqs) > 1 else ()) not in added:  # a long past is slow to hash
                positions = feed.positions(old.next_pos, image)
                depth = old.entries[-1].record.depth if old.entries else 0
                added[past] = tuple(
                    Entry(Record(token, depth + i + 1, place=image.place(i) if image else None), positions[i])
                    for i, token in enumerate(feed.tokens)
                )
            entries = old.entries + added[past]
            rewindable = min(old.rewindable + len(feed.tokens), self.options.n_rollback)
            seqs[seq] = Sequence(entries, rewindable, old.n_shifts, max(old.peak, entries[-1].pos))
        return replace(self, seqs=tuple(seqs))


class Addition(NamedTuple):
    """What one feed of a decode added to one of its sequences."""

    feed: int
    seq: int
    past: tuple[Entry, ...]
    new: tuple[Entry, ...]


def additions(before: History, op: Decode, after: History) -> Iterator[Addition]:
    lengths = [len(sequence.entries) for sequence in before.seqs]
    for i, feed in enumerate(op.feeds):
        for seq in feed.seqs:
            entries, start = after.seqs[seq].entries, lengths[seq]
            lengths[seq] += len(feed.tokens)
            yield Addition(i, seq, entries[:start], entries[start : lengths[seq]])


def distinct_additions(
    before: History, op: Decode, after: History
) -> list[tuple[tuple[Entry, ...], tuple[Entry, ...]]]:
    """Each `past` and `new` once, although sequences that get the same tokens share them."""
    return list({new[0].record: (past, new) for _, _, past, new in additions(before, op, after)}.values())
