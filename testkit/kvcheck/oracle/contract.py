"""The contract: whether a memory must accept an operation, may refuse it, or must refuse it."""

import enum
from dataclasses import dataclass
from typing import Literal

from kvcheck.cases.decode import Decode, Feed
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Load, RangeEdit, Relay, SeqCp, SeqDiv, SeqRm, Shift
from kvcheck.oracle.history import History, Sequence, additions


class Duty(enum.Enum):
    MUST_ACCEPT = "must accept"
    MAY_REFUSE = "may refuse"
    MUST_REFUSE = "must refuse"


class Reason(enum.StrEnum):
    """Why an operation must be refused, and from NO_ROOM on, why it may be."""

    BAD_ID = "the sequence id is out of range"
    NEGATIVE = "a position is below zero"
    BAD_DIVISOR = "the divisor is below one"
    DAMAGED = "the snapshot is damaged"
    OTHER_SNAPSHOT = "a sequence's snapshot and a context's are not interchangeable"
    OTHER_BEGINNING = "a partial snapshot is only for a sequence that begins with its tokens"
    BAD_TOKEN = "a token is outside the vocabulary"
    STRANGERS = "one token goes to sequences with different histories"
    BAD_START = "a decode must continue at the highest position + 1"
    NO_IMAGES = "the model takes no images"
    REORDERS = "the move changes the order of tokens"
    OUT_OF_RANGE = "a position is below zero or past the model's last"
    NO_ROOM = "the tokens, counted without sharing, exceed the capacity"
    DEEP_REWIND = "the rewind is deeper than n_rollback"
    BACK_IN_VIEW = "a token that had left its window comes back into view"
    CROWDED = "tokens share positions, so a window can hold more of them than its size"
    SEPARATE = "the sequences were computed separately, so their histories may differ"
    CORRUPT = "the snapshot has been changed, which only a checksum is sure to show"
    OTHER_CONTEXT = "the snapshot comes from a context with another format or number of sequences"


@dataclass(frozen=True)
class Ruling:
    duty: Duty
    after: History
    """The history if the operation is accepted."""
    reason: Reason | Literal[""] = ""


def judge(history: History, op: Operation) -> Ruling:
    if isinstance(op, Relay):
        there = judge(*history.detour(op)[:2])
        return Ruling(there.duty, history if there.duty is Duty.MUST_REFUSE else history.after(op), there.reason)
    if reason := _invalid(history, op):
        return Ruling(Duty.MUST_REFUSE, history, reason)
    after = history.after(op)
    if reason := _invalid_result(history, after):
        return Ruling(Duty.MUST_REFUSE, history, reason)
    if reason := _excuse(history, op, after):
        return Ruling(Duty.MAY_REFUSE, after, reason)
    return Ruling(Duty.MUST_ACCEPT, after)


def pos_min_range(history: History, seq: int) -> tuple[int, int]:
    """The lowest and the highest right answer of `seq_pos_min`."""
    sequence, spec = history.seqs[seq], history.model.memory_spec
    if not sequence.entries:
        return -1, -1
    first, last = sequence.entries[0], sequence.entries[-1]
    if spec.states:
        return first.pos, last.pos  # a state can be said to hold every token, or only the last
    oldest_needed = [(sequence.in_view(window) or (last,))[0] for window in spec.windows]
    return first.pos, max(entry.pos for entry in (first, *oldest_needed))


def _invalid(history: History, op: Operation) -> Reason | None:
    if not all(0 <= seq < len(history.seqs) for seq in op.ids()):
        return Reason.BAD_ID
    if isinstance(op, RangeEdit) and min(op.p0 or 0, op.p1 or 0) < 0:
        return Reason.NEGATIVE
    if isinstance(op, SeqDiv) and op.d < 1:
        return Reason.BAD_DIVISOR
    if isinstance(op, Load):
        return _invalid_load(history, op)
    if isinstance(op, Decode):
        if op.image and not history.model.memory_spec.patch_width:
            return Reason.NO_IMAGES
        for feed in op.feeds:
            sequences = [history.seqs[seq] for seq in feed.seqs]
            if not all(0 <= token < history.model.n_vocab for token in feed.tokens):
                return Reason.BAD_TOKEN
            if len(sequences) > 1 and len({_text(sequence) for sequence in sequences}) > 1:
                return Reason.STRANGERS
            if sequences[0].entries and not _may_start(history, op, feed):
                return Reason.BAD_START
            if len(op.feeds) > 1:
                history = history.fed(feed, op.image)
    return None


def _invalid_load(history: History, op: Load) -> Reason | None:
    snapshot = history.slots[op.slot]
    if op.cut:
        return Reason.DAMAGED
    if isinstance(snapshot, tuple) != (op.seq is None):
        return Reason.OTHER_SNAPSHOT
    if isinstance(snapshot, tuple):
        return Reason.BAD_ID if any(sequence.entries for sequence in snapshot[len(history.seqs) :]) else None
    return Reason.OTHER_BEGINNING if _text(_beginning(history, op, snapshot)) != _text(snapshot) else None


def _beginning(history: History, op: Load, snapshot: Sequence) -> Sequence:
    """What a load builds on: a partial snapshot on the start of its destination, and any other on itself."""
    if op.seq is None or not history.origins[op.slot].save.partial:
        return snapshot
    return history.seqs[op.seq].where(lambda pos: pos < snapshot.next_pos)


def _text(sequence: Sequence) -> tuple[object, ...]:
    return tuple((record.token, record.place, pos) for record, pos in sequence.entries)


def _doubt(history: History, op: Load) -> Reason | None:
    snapshot, here, there = history.slots[op.slot], history.options, history.origins[op.slot].options
    if op.damages:
        return Reason.CORRUPT
    if (here.cache_type, here.flash_attn) != (there.cache_type, there.flash_attn):
        return Reason.OTHER_CONTEXT
    if isinstance(snapshot, tuple):
        return Reason.OTHER_CONTEXT if len(snapshot) != len(history.seqs) else None
    return Reason.SEPARATE if _beginning(history, op, snapshot).entries != snapshot.entries else None


def _may_start(history: History, op: Decode, feed: Feed) -> bool:
    """Where a model takes images, positions may skip, and a patch may have the highest one so far."""
    next_pos = history.seqs[feed.seqs[0]].next_pos
    if feed.start is None or feed.start == next_pos:
        return True
    return bool(history.model.memory_spec.patch_width) and feed.start >= next_pos - bool(op.image)


def needs_axes(history: History, op: Operation, ruling: Ruling) -> bool:
    """Whether it is an image, or a valid decode that skips positions."""
    if not isinstance(op, Decode) or op.image:
        return isinstance(op, Decode)
    if ruling.duty is Duty.MUST_REFUSE or not history.model.memory_spec.patch_width:
        return False
    return any(past and new[0].pos > past[-1].pos + 1 for _, _, past, new in additions(history, op, ruling.after))


def _invalid_result(before: History, after: History) -> Reason | None:
    for sequence in [new for old, new in zip(before.seqs, after.seqs, strict=True) if new is not old]:
        positions = [entry.pos for entry in sequence.entries]
        if positions != sorted(positions):
            return Reason.REORDERS
        if positions and not (positions[0] >= 0 and positions[-1] < after.model.memory_spec.n_positions):
            return Reason.OUT_OF_RANGE
    return None


def _excuse(before: History, op: Operation, after: History) -> Reason | None:
    spec = before.model.memory_spec
    if isinstance(op, Load) and (doubt := _doubt(before, op)):
        return doubt
    for old, new in edited(before, op, after):
        if spec.states and new.entries and old.entries[-1].record.depth - new.entries[-1].record.depth > old.rewindable:
            return Reason.DEEP_REWIND
    if oldest_returning(before, op, after):
        return Reason.BACK_IN_VIEW
    if isinstance(op, Decode):
        for feed in op.feeds:
            if any(before.seqs[seq].entries != before.seqs[feed.seqs[0]].entries for seq in feed.seqs[1:]):
                return Reason.SEPARATE
    if spec.attention and isinstance(op, Decode | SeqCp | Shift | Load):
        if room(after, None if isinstance(op, Load) and op.seq is None else op.ids()) < 0:
            return Reason.NO_ROOM
        if not before.options.swa_full and (_has_ties_in_view(before) or _has_ties_in_view(after)):
            return Reason.CROWDED
    return None


def edited(before: History, op: Operation, after: History) -> list[tuple[Sequence, Sequence]]:
    """Each sequence that an edit produces, after the one that it was made from."""
    if isinstance(op, SeqCp):
        return [(before.seqs[op.src], after.seqs[op.dst])]
    if isinstance(op, SeqRm | Shift):
        return [(old, new) for old, new in zip(before.seqs, after.seqs, strict=True) if old is not new]
    return []


def oldest_returning(before: History, op: Operation, after: History) -> dict[int, int]:
    """By sequence: the position, before the edit, of the oldest token that it brings back into view."""
    seqs = [(op.src, op.dst)] if isinstance(op, SeqCp) else [(seq, seq) for seq in range(len(before.seqs))]
    found: dict[int, int] = {}
    for src, dst in [(src, dst) for src, dst in seqs if after.seqs[dst].entries] if isinstance(op, RangeEdit) else ():
        for window in before.model.memory_spec.windows:
            old = before.seqs[src]
            returning = {e.record for e in after.seqs[dst].in_view(window)} - {e.record for e in old.in_view(window)}
            for record, pos in old.entries if returning else ():
                if record in returning:
                    found[src] = min(pos, found.get(src, pos))
    return found


def room(history: History, seqs: list[int] | None = None) -> int:
    """The cells left for these sequences, or for any, if none were shared."""
    lengths = [len(sequence.entries) for sequence in history.seqs]
    if history.options.kv_unified:
        return history.options.n_ctx - sum(lengths)
    return history.options.n_ctx // len(lengths) - max(lengths if seqs is None else [lengths[seq] for seq in seqs])


def _has_ties_in_view(history: History) -> bool:
    views = [s.in_view(window) for window in history.model.memory_spec.windows for s in history.seqs if s.entries]
    return any(len({entry.pos for entry in view}) < len(view) for view in views)
