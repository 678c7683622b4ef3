"""The states that matter, and whether a step reached them."""

import enum
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, permutations

from kvcheck.cases.decode import Decode
from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Load, SeqRm
from kvcheck.cases.outcome import Extremes
from kvcheck.oracle.contract import edited, room
from kvcheck.oracle.history import History
from kvcheck.protocols.client import Answer, common_length
from kvcheck.protocols.serving import Features
from kvengine.ext import MemorySpec


class State(enum.StrEnum):
    SHARED = "shared cells"
    HOLES = "holes"
    EVICTED = "evicted window"
    FULL = "full cache"
    SHIFT_RESTORE = "shift, restore"
    REWIND = "rewind"
    LONG = "256+ tokens"


class RareState(enum.StrEnum):
    """Of a server. No table counts these, but a known finding may need one."""

    NEARLY_FULL = "nearly full context"
    MOVED = "moved reuse"
    PAST_WINDOW = "answer past a window"
    TURN_PAST_WINDOW = "long turn past a window"
    """A prompt shares more than a window with another text, and has two tokens or more after that."""


USUAL_EVENTS = frozenset({"requests", "hits", "evictions", "preemptions", "restores", "rejected drafts"})
"""A server may count others too."""
_NEARLY = 8
_DRAFTS = 4
"""Tokens by which drafts may run ahead of an answer."""


def rare_states(answers: Collection[Answer], features: Features, spec: MemorySpec) -> Iterator[RareState]:
    if any(len(each.text()) >= features.capacity - _NEARLY for each in answers):
        yield RareState.NEARLY_FULL
    lengths = [len(each.text()) for each in answers if len(each.completions[0]) > 1]
    if any(length + _DRAFTS > window.size for length in lengths for window in spec.windows):
        yield RareState.PAST_WINDOW
    for answer, other in permutations(answers, 2) if spec.windows else ():
        n_shared = common_length(other.text()[:-1], answer.query.prompt)
        if min(window.size for window in spec.windows) < n_shared <= len(answer.query.prompt) - 2:
            yield RareState.TURN_PAST_WINDOW
            break
    for answer in answers if features.shifts else ():
        others = [other.text(i) for other in answers if other is not answer for i in range(other.query.n)]
        if (answer.reused or 0) > max((common_length(each, answer.query.prompt) for each in others), default=0):
            yield RareState.MOVED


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
    if after.options.max_kv_size and any(len(s.entries) > after.options.max_kv_size for s in live):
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
