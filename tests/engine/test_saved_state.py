import hashlib
import struct

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcheck import tiny_model
from kvengine import BadState, Batch, Context, HistoryLost, MemoryFull, Refused

ARCHS = ["llama", "gemma3", "mamba2", "granitehybrid"]


def eventful(arch, **options):
    """With a hole, shared cells and a pending shift."""
    context = Context(tiny_model(arch), **options)
    context.decode(Batch.of({0: range(1, 8), 2: [9]}))
    context.memory.seq_rm(0, 2, 4)
    context.memory.seq_add(0, 4, None, -2)
    context.memory.seq_cp(0, 1)
    return context


def probe(context, *seqs):
    return context.decode(Batch.of({seq: [5] for seq in seqs}))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_sequence_loads_into_any_context_of_the_model(arch, backend):
    source = eventful(arch, backend=backend)
    other = Context(source.model, kv_unified=False, n_ctx=64, n_seq_max=2, n_rollback=2, poison=True, backend=backend)
    other.decode(Batch.of({1: range(20)}))
    other.load_state(source.save_state(seq=0), seq=1)
    assert np.allclose(probe(other, 1), probe(source, 0), atol=3e-5)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("cache_type", ["f32", "f16", "q8_0"])
def test_a_whole_context_is_restored(arch, cache_type, backend):
    context = eventful(arch, cache_type=cache_type, backend=backend, poison=True)
    state = context.save_state()
    wanted = probe(context, 0, 1, 2)
    context.decode(Batch.of({3: [1]}))
    context.load_state(state)
    assert context.memory.seq_pos_max(3) == -1
    assert np.allclose(probe(context, 0, 1, 2), wanted, atol=3e-5)


def test_a_whole_context_keeps_its_sharing_and_so_always_fits():
    context = eventful("llama", n_ctx=8)
    context.load_state(state := context.save_state())
    assert context.save_state() == state


def test_a_state_that_does_not_fit_leaves_the_destination_alone():
    small = Context(tiny_model("granitehybrid"), n_ctx=4)
    small.decode(Batch.of({0: [1, 2]}))
    before = small.save_state()
    with pytest.raises(MemoryFull):
        small.load_state(eventful("granitehybrid").save_state(0), 0)
    assert small.save_state() == before


@pytest.mark.parametrize(
    ("state", "seq", "message"),
    [
        (lambda own: own[:-1], 0, "truncated"),
        (lambda own: own[:20], 0, "truncated"),
        (lambda own: b"", 0, "truncated"),
        (lambda own: own + b"\0", 0, "checksum"),
        (lambda own: b"GGUF" + own, 0, "not a state"),
        (lambda own: own[:8] + b"\2" + own[9:], 0, "has format 2"),
        (lambda own: "text", 0, "bytes, not str"),
        (lambda own: own, None, "one sequence's"),
        (lambda own: eventful("llama").save_state(), 0, "whole context's"),
        (lambda own: Context(tiny_model("llama"), n_seq_max=1).save_state(), 0, "whole context's"),
        (lambda own: own[:92], 0, "truncated: it has 92 of"),
        (lambda own: eventful("llama", n_seq_max=8).save_state(), None, "8 sequences"),
        (lambda own: eventful("llama", cache_type="f16").save_state(0), 0, "f16 cache"),
        (lambda own: eventful("mamba2").save_state(0), 0, "another model"),
        (lambda own: Context(tiny_model("llama", seed=1)).save_state(0), 0, "another model"),
        (lambda own: Context(tiny_model("llama", eps=0.1)).save_state(0), 0, "another model"),
        (lambda own: Context(tiny_model("llama", rope_base=50)).save_state(0), 0, "another model"),
    ],
)
def test_a_damaged_or_foreign_state_is_refused(state, seq, message):
    context = eventful("llama")
    before = context.save_state()
    with pytest.raises(BadState, match=message):
        context.load_state(state(context.save_state(0)), seq)
    assert context.save_state() == before


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_any_changed_byte_is_noticed(data):
    context = eventful("granitehybrid")
    state = bytearray(context.save_state(0))
    state[data.draw(st.integers(0, 200) | st.integers(0, len(state) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(BadState):
        context.load_state(state, 3)


def resealed(state, arrays):
    body = safetensors.numpy.save(arrays)
    header = state[:12] + struct.pack("<Q", len(body)) + state[20:60]
    return header + hashlib.sha256(header + body).digest() + body


def test_wrong_arrays_under_a_right_checksum_are_refused():
    context = eventful("granitehybrid")
    state, before = context.save_state(0), context.save_state()
    arrays = safetensors.numpy.load(state[92:])
    for name, array in arrays.items():
        for wrong in ({}, {name: array[:0]}, {name: array.astype(np.float64)}):
            with pytest.raises(Refused):
                context.load_state(resealed(state, {**{k: arrays[k] for k in arrays if k != name}, **wrong}), 3)
    assert context.save_state() == before


@pytest.mark.parametrize(("index", "position"), [(0, -1), (0, 3), (-1, 2**31 - 1)])
def test_impossible_positions_under_a_right_checksum_are_refused(index, position):
    context = eventful("llama")
    arrays = safetensors.numpy.load((state := context.save_state(0))[92:])
    arrays["timeline.0"] = arrays["timeline.0"].copy()
    arrays["timeline.0"][0, index] = position
    with pytest.raises(BadState, match="positions are not valid"):
        context.load_state(resealed(state, arrays), 3)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_context_with_fewer_sequences_empties_the_others_and_frees_their_cells(arch):
    small, large = Context(tiny_model(arch), n_seq_max=1), eventful(arch, n_ctx=8)
    small.decode(Batch.of({0: range(7)}))
    large.load_state(small.save_state())
    assert [large.memory.seq_pos_max(seq) for seq in range(4)] == [6, -1, -1, -1]
    assert np.allclose(probe(large, 2), probe(Context(large.model), 0), atol=3e-5)


@pytest.mark.parametrize(("arch", "rows"), [("mamba2", "state/rows.0"), ("gemma3", "swa/rows.0")])
def test_a_state_that_lacks_what_its_next_token_needs_is_refused(arch, rows):
    context = eventful(arch)
    arrays = safetensors.numpy.load((state := context.save_state(0))[92:])
    arrays[rows] = np.full_like(arrays[rows], -1)
    with pytest.raises(HistoryLost):
        context.load_state(resealed(state, arrays), 3)
