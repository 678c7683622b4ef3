"""Each operation's meaning, by example. The fuzzer covers their combinations."""

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Batch, Context, HistoryLost, InvalidArgument, MemoryFull

ARCHS = ["llama", "gemma3", "mamba2", "granitehybrid"]
TOKENS = [(11 * i * i + 5) % 288 for i in range(200)]


def holding(arch, n, *, model=None, **options):
    context = Context(model or tiny_model(arch), poison=True, **options)
    context.decode(Batch.of({0: TOKENS[:n]}))
    return context


def probe(context, seq=0):
    return context.decode(Batch.of({seq: [9, 99]}))


def close(a, b, atol=3e-5):
    return np.allclose(a, b, atol=atol)


def bounds(context, seq=0):
    return context.memory.seq_pos_min(seq), context.memory.seq_pos_max(seq)


@pytest.mark.parametrize("arch", ARCHS)
def test_removing_a_tail_is_as_if_it_was_never_decoded(arch, backend):
    context = holding(arch, 12, n_rollback=3, backend=backend)
    context.memory.seq_rm(0, 9)
    assert bounds(context) == (0, 8)
    assert close(probe(context), probe(holding(arch, 9)))


def test_with_one_layer_a_removal_and_shift_equals_recomputing(backend):
    model = tiny_model("llama", n_layer=1)
    context = holding("llama", 8, model=model, backend=backend)
    context.memory.seq_rm(0, 2, 5)
    context.memory.seq_add(0, 5, None, -3)
    fresh = Context(model)
    fresh.decode(Batch.of({0: TOKENS[:2] + TOKENS[5:8]}))
    assert close(probe(context), probe(fresh))


def test_a_middle_removal_keeps_the_recurrent_state(backend):
    context = holding("mamba2", 8, backend=backend)
    context.memory.seq_rm(0, 2, 5)
    assert close(probe(context), probe(holding("mamba2", 8)))


@pytest.mark.parametrize("arch", ["mamba2", "granitehybrid"])
def test_rewinds_add_up_against_n_rollback(arch, backend):
    context = holding(arch, 10, n_rollback=3, backend=backend)
    context.memory.seq_rm(0, 8)
    with pytest.raises(HistoryLost, match="n_rollback allows a rewind of 3"):
        context.memory.seq_rm(0, 6)
    assert close(probe(context), probe(holding(arch, 8)))  # the attention half was left alone too


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("unified", [True, False])
def test_a_copy_replaces_its_destination(arch, unified, backend):
    context = holding(arch, 6, kv_unified=unified, backend=backend)
    context.decode(Batch.of({1: TOKENS[20:30]}))
    context.memory.seq_cp(0, 1)
    assert bounds(context, 1) == (0, 5)
    assert close(probe(context, 1), probe(context, 0))


@pytest.mark.parametrize("arch", ["mamba2", "granitehybrid"])
def test_a_copy_may_end_early_only_by_n_rollback(arch):
    context = holding(arch, 10, n_rollback=2)
    with pytest.raises(HistoryLost, match="sequence 1 at position 6"):
        context.memory.seq_cp(0, 1, None, 7)
    context.memory.seq_cp(0, 1, None, 8)
    assert close(probe(context, 1), probe(holding(arch, 8)))


def test_a_copy_in_a_unified_cache_takes_no_cells(backend):
    context = holding("llama", 12, n_ctx=16, backend=backend)
    context.memory.seq_cp(0, 1)
    assert close(probe(context, 0), probe(context, 1))


@pytest.mark.parametrize("arch", ["llama", "gemma3", "granitehybrid"])
def test_shift_leaves_a_sharing_sequence_alone(arch, backend):
    context = holding(arch, 6, backend=backend)
    context.memory.seq_cp(0, 1)
    context.memory.seq_add(1, 3, None, 2)
    untouched = probe(holding(arch, 6))
    assert not close(probe(context, 1), untouched, atol=1e-3)
    assert close(probe(context, 0), untouched)


def test_a_shift_without_room_to_unshare_is_refused(backend):
    context = holding("llama", 12, n_ctx=16, backend=backend)
    context.memory.seq_cp(0, 1)
    with pytest.raises(MemoryFull):
        context.memory.seq_add(1, None, None, 1)
    assert bounds(context, 1) == (0, 11)


@pytest.mark.parametrize(("cache_type", "atol"), [("f32", 3e-5), ("f16", 1e-2), ("q8_0", 0.2)])
def test_shifting_a_whole_sequence_twice_changes_nothing(cache_type, atol, backend):
    context = holding("gemma3", 6, cache_type=cache_type, backend=backend)
    context.memory.seq_add(0, None, None, 40)
    context.memory.seq_add(0, None, None, -7)
    assert bounds(context) == (33, 38)
    assert close(probe(context), probe(holding("gemma3", 6)), atol)


def test_a_divide_equals_the_shifts_that_it_stands_for(backend):
    divided, shifted = holding("llama", 4, backend=backend), holding("llama", 4)
    divided.memory.seq_div(0, None, None, 2)
    shifted.memory.seq_add(0, 1, None, -1)  # 0 0 1 2
    shifted.memory.seq_add(0, 2, None, -1)  # 0 0 1 1
    assert bounds(divided) == (0, 1)
    assert close(probe(divided), probe(shifted))


@pytest.mark.parametrize("arch", ARCHS)
def test_keep_and_clear_leave_nothing_behind(arch, backend):
    context = holding(arch, 5, backend=backend)
    context.decode(Batch.of({1: [1], 2: [2]}))
    context.memory.seq_keep(1)
    assert [bounds(context, seq) for seq in range(3)] == [(-1, -1), (0, 0), (-1, -1)]
    context.memory.clear()
    assert close(probe(context, 1), probe(Context(context.model)))


def test_a_sequence_runs_to_twenty_windows_in_a_cache_sized_for_one(backend):
    small = Context(tiny_model("gemma3", window=8), n_seq_max=1, n_ubatch=4, backend=backend)
    full = Context(small.model, n_seq_max=1, swa_full=True)
    assert close(small.decode(Batch.of({0: TOKENS[:160]})), full.decode(Batch.of({0: TOKENS[:160]})))
    cells = 8 + 4
    assert sum(small.memory_needed()["swa"].values()) == 5 * 2 * cells * 2 * 16 * 4  # layers, K and V, heads, width
    assert 160 - cells <= small.memory.seq_pos_min(0) <= 153
    assert full.memory.seq_pos_min(0) == 0


@pytest.mark.parametrize(
    "edit",
    [lambda m: m.seq_rm(0, 10), lambda m: m.seq_cp(0, 1, None, 10), lambda m: m.seq_div(0, None, None, 8)],
    ids=["rewind", "copy", "divide"],
)
def test_an_edit_that_needs_evicted_tokens_is_refused_unless_the_cache_is_full_size(edit, backend):
    context = holding("gemma3", 60, n_seq_max=2, n_ubatch=4, backend=backend)
    before = context.save_state()
    with pytest.raises(HistoryLost, match="swa_full=True"):
        edit(context.memory)
    assert context.save_state() == before
    edit(holding("gemma3", 60, n_seq_max=2, swa_full=True).memory)


@pytest.mark.parametrize(("arch", "hparams"), [("gemma3", {}), ("llama4", {"chunk": 4})])
def test_a_window_cache_keeps_what_n_rollback_promises(arch, hparams):
    model = tiny_model(arch, **hparams)
    for n in range(8, 30):
        context = holding(arch, n, model=model, n_seq_max=1, n_ubatch=1, n_rollback=3)
        context.memory.seq_rm(0, n - 3)
        assert close(probe(context), probe(holding(arch, n - 3, model=model)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.seq_rm(4), "sequence id 4"),
        (lambda m: m.seq_rm(0, 0, -1), "None is the open end"),
        (lambda m: m.seq_cp(0, -1), "sequence id -1"),
        (lambda m: m.seq_keep("0"), "whole number"),
        (lambda m: m.seq_add(0, None, None, -1), "position -1"),
        (lambda m: m.seq_add(0, None, None, 2**31), "out of range"),
        (lambda m: m.seq_add(0, 1, 2, 5), "order"),
        (lambda m: m.seq_div(0, None, None, 0), "at least 1"),
        (lambda m: m.seq_pos_max(9), "sequence id 9"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(edit, message):
    context = holding("granitehybrid", 4)
    before = context.save_state()
    with pytest.raises(InvalidArgument, match=message):
        edit(context.memory)
    assert context.save_state() == before
