"""Sparse attention, by example: an indexer with keys of its own chooses the tokens to attend to."""

import dataclasses

import pytest

from kvcheck import tiny_model
from kvengine import Batch, Context, ModelError
from tests.engine.test_memory import TOKENS, close, holding, probe
from tests.engine.test_memory_specs import redeclared

both = pytest.mark.parametrize("arch", ["deepseek32", "glm-dsa"])


@both
def test_it_is_dense_until_there_are_more_tokens_than_top_k(arch, backend):
    batch = Batch.of({0: TOKENS[:12]})
    sparse, dense = (Context(tiny_model(arch, top_k=top_k), backend=backend).decode(batch) for top_k in (4, 12))
    assert [close(*rows) for rows in zip(sparse, dense, strict=True)] == [True] * 4 + [False] * 8


@pytest.mark.parametrize("top_k", [2, 5])
def test_with_one_layer_only_the_chosen_tokens_are_missed(top_k):
    def next_row(removed):
        context = holding(None, 12, model=tiny_model("deepseek32", n_layer=1, top_k=top_k))
        context.memory.seq_rm(0, removed, removed + 1)
        return context.decode(Batch.of({0: TOKENS[12:13]}))

    whole = next_row(removed=99)
    n_missed = sum(not close(next_row(removed), whole) for removed in range(11))
    assert top_k - 2 <= n_missed <= top_k  # the last two tokens were not tried
    assert n_missed > 0


@both
def test_a_shift_turns_the_index_keys_too(arch, backend):
    model = tiny_model(arch, n_layer=1, head_dim=32)
    context = holding(arch, 24, model=model, backend=backend)
    context.memory.seq_rm(0, 4, 13)
    context.memory.seq_add(0, 13, None, -9)
    fresh = Context(model)
    fresh.decode(Batch.of({0: TOKENS[:4] + TOKENS[13:24]}))
    assert close(probe(context), probe(fresh))


@both
def test_no_token_of_another_sequence_or_from_later_takes_a_place(arch, backend):
    one_by_one = Context(tiny_model(arch), n_ubatch=1).decode(Batch.of({0: TOKENS[:12]}))
    together = Context(tiny_model(arch), backend=backend).decode(Batch.of({0: TOKENS[:12], 1: TOKENS[20:32]}))
    assert close(together[:12], one_by_one)


@both
@pytest.mark.parametrize("kv_unified", [True, False])
def test_the_index_keys_go_with_a_copy_and_when_its_cells_are_unshared(arch, kv_unified, backend):
    context = holding(arch, 12, kv_unified=kv_unified, backend=backend)
    context.memory.seq_cp(0, 1)
    context.memory.seq_add(1, None, None, 7)
    assert close(probe(context, 1), probe(context, 0))


@both
def test_the_index_keys_go_with_a_snapshot(arch, backend):
    source, other = holding(arch, 12, backend=backend), holding(arch, 5, backend=backend)
    other.load_state(source.save_state(seq=0), seq=1)
    assert close(probe(other, 1), probe(source))


def test_a_layer_that_follows_another_keeps_no_index_keys():
    state = holding("glm-dsa", 1).save_state()
    assert [f"blk.{layer}.cache_index".encode() in state for layer in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda indexer: None, "layer 0 selects, but create_memory declared no indexer"),
        (lambda indexer: dataclasses.replace(indexer, width=32), "needs one key of width 32"),
        (lambda indexer: dataclasses.replace(indexer, layer=5), "follows the indexer of layer 5, which must be loaded"),
        (lambda indexer: dataclasses.replace(indexer, top_k=0), "top_k must be at least 1"),
    ],
)
def test_a_wrong_indexer_names_its_cause(change, cause):
    with pytest.raises(ModelError, match=cause):
        Context(redeclared("deepseek32", lambda spec: dataclasses.replace(spec, indexer=change(spec.indexer))))
