"""Where llama.cpp's own rules differ from the contract. Each is from `llama.h`, or from an assertion that says so."""

from kvcheck.cases.ops import Decode, Load, Op, SeqAdd, SeqCp, SeqDiv, SeqRm
from kvcheck.oracle.contract import BACK_IN_VIEW, Duty, Verdict, comes_back_into_view, edited
from kvcheck.oracle.history import History, within
from kvcheck.targets.protocol import Rule


def _invalid_call(history: History, op: Op, verdict: Verdict) -> bool:
    if isinstance(op, Decode):  # llama_decode validates its batch, but cannot compare histories
        negative = any((feed.start or 0) < 0 for feed in op.feeds)
        return negative or (verdict.duty is Duty.MUST_REFUSE and any(len(feed.seqs) > 1 for feed in op.feeds))
    if isinstance(op, Load) and op.cut and (op.seq is None or 0 <= op.seq < len(history.seqs)):
        return isinstance(history.slots[op.slot], tuple) != (op.seq is None)
    return verdict.duty is Duty.MUST_REFUSE


def _batch_too_long(history: History, op: Op, verdict: Verdict) -> bool:
    return isinstance(op, Decode) and sum(len(feed.tokens) for feed in op.feeds) > history.options.n_ctx


def _back_in_view(history: History, op: Op, verdict: Verdict) -> bool:
    return any(comes_back_into_view(history, old, new) for old, new in edited(history, op, verdict.after))


def _moves_shared(history: History, op: Op, verdict: Verdict) -> bool:
    spec = history.model.memory_spec
    if not isinstance(op, SeqAdd | SeqDiv) or not (history.options.kv_unified or spec.states):
        return False
    moved = {record for record, pos in history.seqs[op.seq].entries if within(pos, op.p0, op.p1)}
    return any(
        record in moved for seq, other in enumerate(history.seqs) if seq != op.seq for record, _ in other.entries
    )


def _copies_range(history: History, op: Op, verdict: Verdict) -> bool:
    if not isinstance(op, SeqCp) or (op.p0, op.p1) == (None, None):
        return False
    if op.src == op.dst or not history.options.kv_unified:
        return True
    source, copy = history.seqs[op.src].entries, verdict.after.seqs[op.dst].entries
    return bool(history.model.memory_spec.states) and source[-1:] != copy[-1:]


def _partial_removal(history: History, op: Op, verdict: Verdict) -> bool:
    return isinstance(op, SeqRm) and bool(history.model.memory_spec.states) and bool(op.p0 or op.p1 is not None)


def _shares_tokens(history: History, op: Op, verdict: Verdict) -> bool:
    spec = history.model.memory_spec
    plain = history.options.kv_unified and not spec.states and not spec.windows
    return isinstance(op, Decode) and not plain and any(len(feed.seqs) > 1 for feed in op.feeds)


PRECONDITIONS = (
    Rule("calls that cannot refuse must be given valid arguments", _invalid_call),
    Rule("a batch must not be longer than n_batch", _batch_too_long),
    Rule(f"the caller must consult seq_pos_min before an edit by which {BACK_IN_VIEW}", _back_in_view),
    Rule("a position belongs to a cell, so moving a shared one moves every sequence that has it", _moves_shared),
    Rule("a range can be copied only within a unified cache, and a recurrent state only whole", _copies_range),
)

REFUSALS = (
    Rule("seq_rm returns false if a partial sequence cannot be removed", _partial_removal),
    Rule("one token goes to several sequences only in a unified cache that evicts nothing", _shares_tokens),
)
