"""What a library whose caches are dense arrays has no call for."""

from kvcheck.cases.ops import Decode, Op, SeqCp, SeqRm
from kvcheck.oracle.contract import Duty, Verdict, edited
from kvcheck.oracle.history import History
from kvcheck.targets.protocol import Rule
from kvengine import Model

OPS = ("decode", "seq_rm", "seq_cp", "seq_keep", "clear", "save", "load")


def _invalid(history: History, op: Op, verdict: Verdict) -> bool:
    return verdict.duty is Duty.MUST_REFUSE


def _leaves_a_gap(history: History, op: Op, verdict: Verdict) -> bool:
    if isinstance(op, Decode):
        return any(sequence.entries and sequence.entries[0].pos for sequence in verdict.after.seqs)
    return any(new.entries != old.entries[: len(new.entries)] for old, new in edited(history, op, verdict.after))


def rewinds_lossy_cache(history: History, op: Op, verdict: Verdict) -> bool:
    """Whether the operation rewinds a cache that may have forgotten something. Only an exact model is sure not to."""
    model = history.model
    lossless = isinstance(model, Model) and model.memory_spec.kind == "kv"
    changes = edited(history, op, verdict.after) if isinstance(op, SeqRm | SeqCp) and not lossless else ()
    return any(0 < len(new.entries) < len(old.entries) for old, new in changes)


PRECONDITIONS = (
    Rule("the library does not validate tokens, rows or saved caches, so they must be valid", _invalid),
    Rule("a cache starts at position 0 and can lose only its tail", _leaves_a_gap),
)
