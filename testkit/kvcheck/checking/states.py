"""The states that matter, and whether a step reached them."""

import enum
from collections.abc import Iterator, Sequence
from itertools import pairwise

from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Load, SeqRm
from kvcheck.cases.outcome import Extremes
from kvcheck.oracle.contract import edited, room
from kvcheck.oracle.history import History
from kvengine.ext import MemorySpec


class State(enum.StrEnum):
    SHARED = "shared cells"
    HOLES = "holes"
    EVICTED = "evicted window"
    FULL = "full cache"
    SHIFT_RESTORE = "shift, restore"
    REWIND = "rewind"
    LONG = "256+ tokens"


def possible_states(spec: MemorySpec) -> list[str]:
    return [s for s in State if (s is not State.EVICTED or spec.windows) and (s is not State.FULL or spec.attention)]


def extremes(op: Decode, after: History, n_steps: int) -> Extremes:
    fed = [after.seqs[seq] for seq in op.ids()]
    return Extremes(
        position=max(sequence.next_pos for sequence in fed) - 1,
        length=max(len(sequence.entries) for sequence in fed),
        batch=sum(len(feed.tokens) for feed in op.feeds),
        sequences=len(after.live()),
        id=max(op.ids()),
        shifts=max(sequence.n_shifts for sequence in fed),
        steps=n_steps,
    )


def reached(before: History, op: Operation, after: History, lowest: Sequence[int]) -> Iterator[State]:
    """By an accepted operation. `lowest` is the target's `seq_pos_min` for each sequence, if it tells."""
    spec, live = after.model.memory_spec, [s for s in after.seqs if s.entries]
    records = [entry.record for s in live for entry in s.entries]
    if (after.options.kv_unified or spec.states) and len(set(records)) < len(records):
        yield State.SHARED
    if isinstance(op, SeqRm) and any(b.record.depth > a.record.depth + 1 for s in live for a, b in pairwise(s.entries)):
        yield State.HOLES
    # Where the target does not tell, a token that has left its window counts as evicted.
    lowest = lowest or [s.next_pos - min(w.size for w in spec.windows) for s in after.seqs if spec.windows]
    if spec.windows and any(s.entries and low > s.entries[0].pos for s, low in zip(after.seqs, lowest, strict=False)):
        yield State.EVICTED
    if spec.attention and room(after) == 0:
        yield State.FULL
    if isinstance(op, Load) and any(s.n_shifts for s in (after.seqs if op.seq is None else [after.seqs[op.seq]])):
        yield State.SHIFT_RESTORE
    if any(
        new.entries and new.entries[-1].record is not old.entries[-1].record for old, new in edited(before, op, after)
    ):
        yield State.REWIND
    if isinstance(op, Decode) and len(records) > 256:
        yield State.LONG
