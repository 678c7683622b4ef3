"""Capabilities for the usual cache: an array for each sequence, indexed by position."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvcheck.cases.decode import Decode
from kvcheck.cases.ops import Load, Op, Save, SeqCp, SeqRm
from kvcheck.oracle.contract import Duty, Ruling, edited, room
from kvcheck.oracle.history import History
from kvcheck.protocols.memory import Capabilities, Rule


def is_invalid(history: History, op: Op, ruling: Ruling) -> bool:
    return ruling.duty is Duty.MUST_REFUSE


def leaves_a_gap(history: History, op: Op, ruling: Ruling) -> bool:
    if isinstance(op, Decode):
        return any(sequence.entries and sequence.entries[0].pos for sequence in ruling.after.seqs)
    return any(new.entries != old.entries[: len(new.entries)] for old, new in edited(history, op, ruling.after))


def _has_rare_arguments(history: History, op: Op, ruling: Ruling) -> bool:
    match op:
        case Decode(feeds, logits):
            return logits != "all" or any(len(feed.seqs) > 1 for feed in feeds)
        case SeqCp(src, dst, p0, p1):
            return src == dst or (p0, p1) != (None, None)
        case SeqRm(seq, _, p1):
            return seq is None or p1 is not None
    return isinstance(op, Save | Load) and op.seq is None


_PRECONDITIONS = (
    Rule("a dense cache is given only valid arguments", is_invalid),
    Rule("a dense cache is never overfilled", lambda history, op, ruling: room(ruling.after) < 0),
    Rule("a dense cache starts at position 0 and can lose only its tail", leaves_a_gap),
    Rule("a dense cache gets one sequence a token or call, whole copies, and returns every row", _has_rare_arguments),
)


def dense_capabilities(ops: Collection[str] = ("decode", "seq_rm"), **changes: Any) -> Capabilities:
    """The session never has to refuse anything. Further keywords replace fields of `Capabilities`."""
    options = {"n_ctx": (64, 16, 32, 128, 320), "n_seq_max": (2, 1, 3, 4)}
    return replace(Capabilities(ops=ops, options=options, preconditions=_PRECONDITIONS), **changes)
