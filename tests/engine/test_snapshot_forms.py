"""Partial snapshots, those on the device or in a file, clearing the data, and aborting a decode."""

import itertools

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Aborted, BadState, Batch, Context, InvalidArgument


def prefilled(arch, **options):
    context = Context(tiny_model(arch), n_ubatch=4, poison=True, **options)
    context.decode(Batch.of({0: range(1, 21)}))
    return context


def probe(context, seq=0):
    return context.decode(Batch.of({seq: [5]}))


@pytest.mark.parametrize("arch", ["gemma3", "granitehybrid"])
def test_a_partial_snapshot_is_smaller_and_takes_a_sequence_back_past_what_a_removal_can(arch):
    context = prefilled(arch, n_seq_max=1)
    partial = context.save_state(0, partial=True)
    assert len(partial) < len(context.save_state(0))
    wanted = probe(context)
    context.decode(Batch.of({0: range(40)}))
    context.load_state(partial, 0)
    assert np.allclose(probe(context), wanted, atol=3e-5)


def test_a_partial_snapshot_is_refused_by_a_sequence_with_other_tokens():
    context = prefilled("granitehybrid")
    context.decode(Batch.of({1: range(2, 30)}))
    with pytest.raises(BadState, match="sequence 1 does not begin with its tokens"):
        context.load_state(context.save_state(0, partial=True), 1)
    assert context.memory.seq_pos_max(1) == 27
    with pytest.raises(InvalidArgument, match="is of one sequence"):
        context.save_state(partial=True)


def test_a_snapshot_on_the_device_moves_no_keys_and_stays_with_its_context():
    context = prefilled("granitehybrid", backend="simulated")
    before = context.traffic()
    context.load_state(state := context.save_state_on_device(0), 1)
    moved = context.traffic() - before
    assert (moved.downloads, moved.uploaded_bytes < len(context.save_state(0)) / 4) == (0, True)
    assert np.allclose(probe(context, 1), probe(context), atol=3e-5)
    with pytest.raises(BadState, match="another context"):
        Context(context.model, backend="simulated").load_state(state, 0)


def test_a_state_file_is_not_touched_by_a_save_that_is_refused(tmp_path):
    context = prefilled("llama")
    context.save_state_file(path := tmp_path / "state", 0)
    with pytest.raises(InvalidArgument):
        context.save_state_file(path, 9)
    context.load_state_file(path, 1)
    assert np.allclose(probe(context, 1), probe(context), atol=3e-5)


@pytest.mark.parametrize("data", [False, True])
def test_only_a_clear_with_data_writes_to_the_device(data):
    context = Context(tiny_model("llama"), backend="simulated")
    wanted, before = probe(context), context.traffic()
    context.memory.clear(data=data)
    assert bool((context.traffic() - before).launches) == data
    assert np.allclose(probe(context), wanted, atol=3e-5)


def test_an_aborted_decode_keeps_the_tokens_that_it_has_computed():
    context, n_asked = Context(tiny_model("granitehybrid"), n_ubatch=4), itertools.count()
    with pytest.raises(Aborted, match="after 8 of its 20 tokens"):
        context.decode(Batch.of({0: range(1, 21)}), abort=lambda: next(n_asked) == 2)
    assert context.memory.seq_pos_max(0) == 7
    assert len(context.decode(Batch.of({0: range(9, 21)}), abort=lambda: False)) == 12
    assert np.allclose(probe(context), probe(prefilled("granitehybrid")), atol=3e-5)
