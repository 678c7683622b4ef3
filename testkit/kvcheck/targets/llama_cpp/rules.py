"""Where llama.cpp's own rules differ from the contract. Each follows llama.h, or an assertion in the source."""

from kvcheck import Decode, Duty, History, Load, Reason, Relay, Rule, Ruling, SeqCp, SeqRm
from kvcheck.ext import Operation, Shift, additions, batch_of, room, within
from kvengine import Model


def _compressed(history: History) -> bool:
    return "kv_cache_dsv4" in getattr(history.model, "memory_classes", ())


def _one_stream(history: History) -> bool:
    return (history.options.kv_unified and not _compressed(history)) or len(history.seqs) == 1


def _unknown_seq(history: History, op: Operation) -> bool:
    return not all(0 <= seq < len(history.seqs) for seq in op.ids())


def _invalid_call(history: History, op: Operation, ruling: Ruling) -> bool:
    if isinstance(op, Load):  # it can refuse a damaged snapshot
        other_kind = isinstance(history.slots[op.slot], tuple) != (op.seq is None)
        return _unknown_seq(history, op) or other_kind or ruling.reason is Reason.OTHER_BEGINNING
    return not isinstance(op, Decode) and ruling.duty is Duty.MUST_REFUSE


def _batch_too_long(history: History, op: Operation, ruling: Ruling) -> bool:
    return isinstance(op, Decode) and sum(len(feed.tokens) for feed in op.feeds) > history.options.n_ctx


def _couples_strangers(history: History, op: Operation, ruling: Ruling) -> bool:
    """llama_decode compares only the bounds of the sequences."""
    if not isinstance(op, Decode) or _unknown_seq(history, op):
        return False
    groups = [[history.seqs[seq] for seq in feed.seqs] for feed in op.feeds if len(feed.seqs) > 1]
    return any(len({s.entries for s in group}) > 1 and len({s.next_pos for s in group}) == 1 for group in groups)


def _copies_range_across(history: History, op: Operation, ruling: Ruling) -> bool:
    across = bool(history.model.memory_spec.attention) and not _one_stream(history)
    return isinstance(op, SeqCp) and op.src != op.dst and across and bool(op.p0 or op.p1 is not None)


def _copies_part_of_blocks(history: History, op: Operation, ruling: Ruling) -> bool:
    in_blocks = {"kv_cache_dsv4", "memory_hybrid_idx"}.intersection(getattr(history.model, "memory_classes", ()))
    return isinstance(op, SeqCp) and bool(in_blocks) and bool(op.p0 or op.p1 is not None)


def _trims_by_copy(history: History, op: Operation, ruling: Ruling) -> bool:
    return isinstance(op, SeqCp) and op.src == op.dst and ruling.after.seqs[op.dst] != history.seqs[op.src]


PRECONDITIONS = (
    Rule("calls that cannot refuse must be given valid arguments", _invalid_call),
    Rule("a batch must not be longer than n_batch", _batch_too_long),
    Rule("sequences that get one token together must hold the same tokens", _couples_strangers),
    Rule("between per-sequence caches, only a whole sequence can be copied", _copies_range_across),
    Rule("where keys are compressed or pooled in blocks, only a whole sequence can be copied", _copies_part_of_blocks),
    Rule("a copy only adds tokens, so one onto its own source cannot drop any", _trims_by_copy),
)


def _moves_shared(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, Shift):
        return False
    # A recurrent cell stands for a sequence's last token alone.
    cells = slice(None) if history.model.memory_spec.attention and _one_stream(history) else slice(-1, None)
    if cells.start and not history.model.memory_spec.states:
        return False
    moved = {record for record, pos in history.seqs[op.seq].entries[cells] if within(pos, op.p0, op.p1)}
    others = (other for seq, other in enumerate(history.seqs) if seq != op.seq)
    return any(record in moved for other in others for record, _ in other.entries[cells])


def _copies_earlier_state(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, SeqCp) or not history.model.memory_spec.states:
        return False
    return history.seqs[op.src].entries[-1:] != ruling.after.seqs[op.dst].entries[-1:]


def _fails_over_tokens(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, Load) or not any(op.seq in (None, seq) for seq in history.live()):
        return False
    bounded = op.seq is not None and bool(history.model.memory_spec.attention)
    return op.damages or (bounded and room(ruling.after, op.ids()) < 0)


def _unchecked_batch(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, Decode):
        return False
    any_id = history.options.kv_unified and not history.model.memory_spec.states
    if any_id and max(op.ids()) >= len(history.seqs):
        return True
    if ruling.duty is not Duty.MUST_REFUSE:
        return False
    return not all(
        0 <= (pos or 0) < history.model.memory_spec.n_positions for pos in batch_of(history, op).positions or ()
    )


def _jumps_forward(history: History, op: Operation, ruling: Ruling) -> bool:
    """The contract allows it where an exact model takes images. The memory spec of another does not say."""
    if not isinstance(op, Decode) or isinstance(history.model, Model) or _unknown_seq(history, op):
        return False
    return any(0 < history.seqs[feed.seqs[0]].next_pos < (feed.start or 0) for feed in op.feeds)


def _places_go_back(history: History, op: Operation, ruling: Ruling) -> bool:
    """As when an image goes on at the position of another, which is larger."""
    if not isinstance(op, Decode) or not op.image or ruling.duty is Duty.MUST_REFUSE:
        return False
    return any(
        pos == new[0].pos and (record.place or (0, 0)) > op.image.place(0)
        for _, _, past, new in additions(history, op, ruling.after)
        for record, pos in past
    )


def _outruns_rows(history: History, op: Operation, ruling: Ruling) -> bool:
    highest = max(sequence.next_pos for sequence in ruling.after.seqs)
    n_ctx = history.options.n_ctx // (1 if history.options.kv_unified else len(history.seqs))
    padded = 256 * getattr(history.model, "least_compression", 1)  # it allocates rows by 256
    return isinstance(op, Decode) and _compressed(history) and highest > max(n_ctx, padded)


QUIRKS = (
    Rule("compressed keys have a row for each block of positions, so a position past n_ctx aborts", _outruns_rows),
    Rule("tokens of one position see each other by row and column, not in the order they came", _places_go_back),
    Rule("a position belongs to a cell, so moving a shared one moves every sequence that has it", _moves_shared),
    Rule("a copy takes the source's latest recurrent state, whatever its range", _copies_earlier_state),
    Rule("a load that fails may have dropped what its destination held", _fails_over_tokens),
    Rule("nothing checks a batch's positions against the model, or its ids in a unified cache", _unchecked_batch),
    Rule("a model with M-RoPE lets a decode skip positions", _jumps_forward),
)


def _partial_removal(history: History, op: Operation, ruling: Ruling) -> bool:
    return isinstance(op, SeqRm) and bool(history.model.memory_spec.states) and bool(op.p0 or op.p1 is not None)


def _shares_tokens(history: History, op: Operation, ruling: Ruling) -> bool:
    spec = history.model.memory_spec
    plain = _one_stream(history) and not spec.states and not spec.windows
    return isinstance(op, Decode) and not plain and any(len(feed.seqs) > 1 for feed in op.feeds)


def _n_streams(history: History) -> int:
    return 1 if _one_stream(history) else len(history.seqs)


def _other_streams(history: History, op: Operation, ruling: Ruling) -> bool:
    if not isinstance(op, Relay) or not history.model.memory_spec.attention:
        return False
    return _n_streams(history) != _n_streams(history.detour(op)[0])


REFUSALS = (
    Rule("a snapshot loads only into a cache with as many streams", _other_streams),
    Rule("seq_rm returns false if a partial sequence cannot be removed", _partial_removal),
    Rule("one token goes to several sequences only in a unified cache that evicts nothing", _shares_tokens),
)
