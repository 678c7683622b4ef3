import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Batch, Context, InvalidArgument, MemoryFull, OptionError

ARCHS = ["llama", "gemma3", "mamba2", "granitehybrid"]
TOKENS = [(7 * i * i + 3) % 288 for i in range(20)]


def close(a, b):
    return a.shape == b.shape and np.allclose(a, b, atol=3e-5)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("unified", [True, False])
def test_batching_changes_nothing(arch, unified, backend):
    model = tiny_model(arch)
    alone = [Context(model).decode(Batch.of({0: tokens})) for tokens in (TOKENS, TOKENS[:4:-1])]
    context = Context(model, n_ubatch=3, kv_unified=unified, backend=backend)
    assert close(context.decode(Batch.of({2: TOKENS, 0: TOKENS[:4:-1]})), np.concatenate(alone))


@pytest.mark.parametrize("arch", ARCHS)
def test_interleaved_rows_come_back_in_batch_order(arch, backend):
    model = tiny_model(arch)
    grouped = Context(model).decode(Batch.of({0: [1, 2], 1: [3, 4]}))
    batch = Batch([3, 1, 2, 4], [1, 0, 0, 1], logits=[True, False, True, True])
    assert close(Context(model, backend=backend).decode(batch), grouped[[2, 1, 3]])


def test_a_batch_without_logits_still_fills_the_cache(backend):
    context = Context(tiny_model("granitehybrid"), backend=backend)
    assert context.decode(Batch.of({0: TOKENS[:-1]}, logits="none")).shape == (0, 288)
    whole = Context(context.model).decode(Batch.of({0: TOKENS}, logits="last"))
    assert close(context.decode(Batch.of({0: TOKENS[-1:]})), whole)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("unified", [True, False])
def test_a_shared_prefix_can_part_within_one_batch(arch, unified, backend):
    model = tiny_model(arch)
    context = Context(model, kv_unified=unified, backend=backend)
    logits = context.decode(Batch.of({(0, 1): [1, 2, 3], (0,): [4], (1,): [5]}))
    assert close(logits[:4], Context(model).decode(Batch.of({0: [1, 2, 3, 4]})))
    assert close(logits[4:], Context(model).decode(Batch.of({0: [1, 2, 3, 5]}, logits="last")))


def test_sequences_that_were_fed_the_same_can_share_a_token():
    context = Context(tiny_model("llama"))
    context.decode(Batch.of({0: [1, 2], 1: [1]}))
    context.decode(Batch.of({1: [2]}))
    context.decode(Batch.of({(0, 1): [3]}))
    assert [context.memory.seq_pos_max(seq) for seq in (0, 1)] == [2, 2]


def test_an_empty_sequence_starts_anywhere():
    model = tiny_model("llama")
    context = Context(model)
    far = context.decode(Batch.of({0: TOKENS}, start={0: 1_000_000}))
    assert (context.memory.seq_pos_min(0), context.memory.seq_pos_max(0)) == (1_000_000, 1_000_019)
    assert close(far, Context(model).decode(Batch.of({0: TOKENS})))


@pytest.mark.parametrize("arch", ["llama", "granitehybrid"])
@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (Batch.of({0: [1, 2, 288]}), InvalidArgument, "token 288 is out of range"),
        (Batch.of({0: [1, 2.5]}), InvalidArgument, "whole number"),
        (Batch.of({0: [1], 4: [1]}), InvalidArgument, "sequence id 4 is out of range"),
        (Batch.of({1: [1], 0: [1]}, start={0: 9}), InvalidArgument, "continues at position 3, not at 9"),
        (Batch.of({0: [1], 1: [1]}, start={1: -1}), InvalidArgument, "position -1"),
        (Batch.of({(0, 1): [1]}), InvalidArgument, "histories differ"),
        (Batch([1, 2, 3], [(1, 2), 2, (1, 2)]), InvalidArgument, "histories differ"),
        (Batch([1, 2], [0]), InvalidArgument, "2 tokens but 1 entries in seqs"),
        (Batch([], []), InvalidArgument, "empty"),
        ({0: [1]}, InvalidArgument, "takes a Batch"),
        (Batch.of({1: [1, 2], 0: TOKENS}), MemoryFull, "kv cache is full"),
    ],
)
def test_a_refused_batch_changes_nothing(arch, batch, error, message, backend):
    context = Context(tiny_model(arch), n_ctx=16, n_ubatch=2, backend=backend)
    context.decode(Batch.of({0: [4, 5, 6]}))
    before = context.save_state()
    with pytest.raises(error, match=message):
        context.decode(batch)
    assert context.save_state() == before
    context.decode(Batch.of({0: TOKENS[:13]}))  # every cell is still there to be had


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_ctx": 0}, "n_ctx must be a whole number from 1"),
        ({"cache_type": "q4"}, "choices are: f16, f32, q8_0"),
        ({"n_ubach": 2}, "Did you mean n_ubatch"),
        ({"kv_unified": False, "n_ctx": 2}, "cannot be divided"),
        ({"n_gpu_layers": -1}, "n_gpu_layers"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        Context(tiny_model("llama"), **options)


def test_returned_logits_are_not_overwritten_by_the_next_decode():
    context = Context(tiny_model("llama"))
    first = context.decode(Batch.of({0: [1]}))
    kept = first.copy()
    context.decode(Batch.of({0: [2]}))
    assert np.array_equal(first, kept)


@pytest.mark.parametrize(("tokens", "n_passes"), [({0: TOKENS[:8]}, 1), ({0: TOKENS}, 3), ({0: [1, 2], 1: [3, 4]}, 1)])
@pytest.mark.parametrize("arch", ["llama", "mamba2"])
def test_micro_batches_are_as_full_as_they_can_be(arch, tokens, n_passes):
    context = Context(tiny_model(arch), n_ubatch=8, backend="simulated")
    context.decode(Batch.of(tokens))
    assert context.traffic().downloads == n_passes
