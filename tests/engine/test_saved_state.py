import hashlib
import struct

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies as st

from kvcheck import tiny_model
from kvengine import BadState, Batch, Context, HistoryLost, MemoryFull, Model, Refused
from kvengine.ext import architectures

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


def state_of(model):
    context = Context(model)
    context.decode(Batch.of({0: [1, 2, 3]}))
    return context.save_state()


def continued(model, state):
    context = Context(model)
    context.load_state(state)
    return probe(context, 0)


@pytest.mark.parametrize(
    ("arch", "hparams"),
    [
        *((a.name, {}) for a in architectures() if type(a).__module__.startswith("kvengine.")),
        ("lfm2", {"window": 2, "rope_base": 100}),
        ("falcon-h1", {"key_factor": 0.3, "embedding_factor": 5.7, "ssm_in_factor": 1.1}),
        ("llama", {"rope_scaling": "llama3", "rope_factor": 8}),
        ("llama", {"rope_scaling": "yarn", "rope_factor": 3.3, "rope_base": 1234.567, "eps": 3e-6}),
    ],
)
def test_a_model_takes_its_own_state_through_every_format(arch, hparams, tmp_path):
    models = [tiny_model(arch, **hparams)]
    for source, name in ((0, "a.gguf"), (0, "b"), (2, "c"), (3, "d.gguf")):
        models[source].save(tmp_path / name)
        models.append(Model.load(tmp_path / name))
    first, *others = models
    wanted = continued(first, state := state_of(first))
    for other in others:
        assert np.allclose(continued(other, state), wanted, atol=1e-4)
        assert np.allclose(continued(first, state_of(other)), wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["blk.0.ssm_a", "blk.1.attn_q.weight", "blk.1.attn_v.weight"])
@pytest.mark.parametrize("change", ["one number", "two numbers swapped", "half precision"])
def test_more_than_rounding_in_one_weight_makes_another_model(name, change):
    model = tiny_model("granitehybrid")
    changed = model.weights[name].copy()
    if change == "one number":
        changed.flat[0] += 1e-3
    elif change == "two numbers swapped":
        changed.flat[:2] = changed.flat[1], changed.flat[0]
    else:
        changed = changed.astype(np.float16)
    other = Model(model.architecture, model.hparams, lambda weight: {**model.weights, name: changed}[weight.name])
    with pytest.raises(BadState, match="another model"):
        Context(other).load_state(state_of(model))


@pytest.mark.parametrize("hparams", [{"window": 3}, {"window": 0}, {"rope_base": 101}, {"eps": 1e-6}])
def test_another_constant_makes_another_model_under_any_name(hparams, tmp_path):
    usual = {"window": 2, "rope_base": 100}
    tiny_model("lfm2", **usual | hparams).save(tmp_path / "other")
    with pytest.raises(BadState, match="another model"):
        Context(Model.load(tmp_path / "other")).load_state(state_of(tiny_model("lfm2", **usual)))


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
