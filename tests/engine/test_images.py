"""Images, by example: patches come as embeddings, share one position, and are turned by their rows and columns."""

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Batch, Context, HistoryLost, InvalidArgument, MemoryFull, Patch
from tests.engine.test_memory import bounds, close, holding, probe

EMBEDDINGS = np.random.default_rng(0).normal(size=(6, 64))
PATCHES = [Patch(embedding, *divmod(i, 3)) for i, embedding in enumerate(EMBEDDINGS)]
both = pytest.mark.parametrize("arch", ["qwen3vl", "qwen35"])


def image(patches=PATCHES, *, seq=0, pos=None):
    n = len(patches)
    return Batch([0] * n, [seq] * n, [pos] * n, patches=patches)


def chat(arch, **options):
    """Text at positions 0 and 1, an image at 2, and text at 5 and 6."""
    context = holding(arch, 2, **options)
    context.decode(image())
    context.decode(Batch.of({0: [7, 8]}, start={0: 5}))
    return context


@both
def test_an_image_takes_one_position_and_a_cell_for_each_patch(arch):
    context = holding(arch, 2, n_ctx=8)
    assert context.decode(image()).shape[0] == 6
    assert bounds(context) == (0, 2)
    with pytest.raises(MemoryFull):
        probe(context)


@both
def test_a_patch_in_the_corner_with_a_tokens_embedding_is_that_token(arch, backend):
    embedding = tiny_model(arch).weights["token_embd.weight"][9]
    as_patch = holding(arch, 3, backend=backend).decode(image([Patch(embedding, 0, 0)]))
    assert close(as_patch, holding(arch, 3).decode(Batch.of({0: [9]})))


@both
def test_the_row_and_the_column_each_turn_a_patch_in_their_own_way(arch):
    a, b, c = (holding(arch, 3).decode(image([Patch(EMBEDDINGS[0], *place)])) for place in ((0, 0), (2, 0), (0, 2)))
    assert not any(close(*pair) for pair in ((a, b), (a, c), (b, c)))


@both
@pytest.mark.parametrize("n_ubatch", [1, 4, 32])
def test_a_patch_sees_those_before_it_however_the_image_is_split(arch, n_ubatch, backend):
    parts = holding(arch, 2)
    wanted = np.concatenate([parts.decode(image([patch], pos=2)) for patch in PATCHES])
    assert close(holding(arch, 2, n_ubatch=n_ubatch, backend=backend).decode(image()), wanted)


@both
def test_text_and_patches_may_share_a_batch(arch, backend):
    context = holding(arch, 2, backend=backend)
    context.decode(Batch([0] * 6 + [7, 8], [0] * 8, [None] * 6 + [5, None], patches=[*PATCHES, None, None]))
    assert close(probe(context), probe(chat(arch)))


@both
def test_removing_its_position_removes_the_whole_image(arch, backend):
    context = chat(arch, n_rollback=8, backend=backend)
    context.memory.seq_rm(0, 2)
    assert close(probe(context), probe(holding(arch, 2)))


def test_a_rewind_of_a_state_counts_tokens_and_not_positions():
    context = chat("qwen35", n_rollback=2)
    context.memory.seq_rm(0, 3)  # four positions, and two tokens
    assert bounds(context) == (0, 2)
    with pytest.raises(HistoryLost):
        chat("qwen35", n_rollback=7).memory.seq_rm(0, 2)  # five positions, and eight tokens


@both
def test_a_shift_and_a_snapshot_keep_the_rows_and_columns(arch, backend):
    source, other = chat(arch, backend=backend), holding(arch, 1, backend=backend)
    source.memory.seq_add(0, None, None, 11)
    other.load_state(source.save_state(seq=0), seq=1)
    assert close(probe(other, 1), probe(chat(arch)))


def test_sequences_with_different_images_cannot_share_a_token():
    context = Context(tiny_model("qwen3vl"))
    for seq, patch in enumerate((PATCHES[0], PATCHES[0], PATCHES[0]._replace(embedding=EMBEDDINGS[1]))):
        context.decode(image([patch], seq=seq))
    with pytest.raises(InvalidArgument, match="their histories differ"):
        context.decode(Batch.of({(0, 2): [5]}))
    context.decode(Batch.of({(0, 1): [5]}))


@pytest.mark.parametrize(
    ("arch", "batch", "cause"),
    [
        ("llama", image(), "takes no images"),
        ("llama", Batch.of({0: [1]}, start={0: 5}), "continues at position 3, not at 5"),
        ("qwen3vl", Batch.of({0: [1]}, start={0: 2}), "continues at position 3, not at 2"),
        ("qwen3vl", image(pos=1), "not at 1"),
        ("qwen3vl", image([Patch(EMBEDDINGS[0][:8], 0, 0)]), "must be 64 finite numbers"),
        ("qwen3vl", image([Patch([np.nan] * 64, 0, 0)]), "must be 64 finite numbers"),
        ("qwen3vl", image([Patch("cat.png", 0, 0)]), "not an array of numbers"),
        ("qwen3vl", image([Patch(EMBEDDINGS[0], -1, 0)]), "row"),
        ("qwen3vl", image([EMBEDDINGS[0]]), "must be a Patch or None"),
        ("qwen3vl", Batch([0], [0], patches=PATCHES), "1 tokens but 6 entries in patches"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(arch, batch, cause):
    context = holding(arch, 3)
    with pytest.raises(InvalidArgument, match=cause):
        context.decode(batch)
    assert bounds(context) == (0, 2)
