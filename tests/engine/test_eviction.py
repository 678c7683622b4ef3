"""When a window-size cache lets tokens go, and which. The contract allows a range; these pin the engine's choice."""

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Batch, Context, HistoryLost


def decoded(context, **lengths):
    for name, n in lengths.items():
        context.decode(Batch.of({"ab".index(name): range(n)}))
    return context


def windowed(**options):
    """Each sequence adds 4 cells, and its n_rollback, to the one of a micro-batch."""
    return Context(tiny_model("gemma3", window=4), **{"n_seq_max": 2, "n_ubatch": 1, "poison": True, **options})


def lowest(context):
    return [context.memory.seq_pos_min(seq) for seq in range(context.options.n_seq_max)]


@pytest.mark.parametrize(("n_rollback", "n_cells"), [(0, 5), (2, 7)])
def test_nothing_goes_until_the_cache_is_full_and_then_all_that_no_rewind_needs(n_rollback, n_cells):
    context = decoded(windowed(n_seq_max=1, n_rollback=n_rollback), a=n_cells)
    assert lowest(context) == [0]
    assert lowest(decoded(context, a=1)) == [2]


def test_tokens_are_kept_for_a_rewind_across_a_gap():
    context = decoded(windowed(n_seq_max=1, n_rollback=1), a=6)
    context.memory.seq_add(0, 5, None, 20)
    assert lowest(decoded(context, a=1)) == [2]  # without its last token, the sequence goes on at 5 and sees 2


def test_tied_tokens_out_of_view_are_kept_for_a_rewind_only_while_there_is_room():
    context = decoded(windowed(n_seq_max=1, n_rollback=2), a=7)
    context.memory.seq_add(0, 5, None, 20)
    context.memory.seq_add(0, 1, 5, -1)
    context.memory.seq_add(0, 3, 4, -1)  # 0 0 1 2 2 25 26: a rewind by two would need all seven cells
    assert lowest(decoded(context, a=1)) == [0]
    with pytest.raises(HistoryLost):
        context.memory.seq_rm(0, 25)


def test_a_full_stream_takes_nothing_from_the_other():
    assert lowest(decoded(windowed(kv_unified=False), a=5, b=6)) == [0, 2]


@pytest.mark.parametrize(("p0", "wanted"), [(3, [0, 0]), (0, [3, 4])])
def test_a_shift_evicts_only_if_its_copies_do_not_fit_and_copies_nothing_that_has_gone(p0, wanted):
    context, roomy = decoded(windowed(), a=6), decoded(windowed(swa_full=True), a=6)
    for each in (context, roomy):
        each.memory.seq_cp(0, 1)
        each.memory.seq_add(1, p0, None, 1)
    assert lowest(context) == wanted
    batch = Batch.of({0: [1], 1: [1]})
    assert np.allclose(context.decode(batch), roomy.decode(batch), atol=3e-5)


@pytest.mark.parametrize(("n_other", "wanted"), [(3, [0, 0]), (4, [0, 3])])
def test_a_load_leaves_out_expired_tokens_only_if_they_do_not_fit(n_other, wanted):
    context = decoded(windowed(), a=n_other)
    context.load_state(decoded(windowed(), a=6).save_state(0), 1)
    assert lowest(context) == wanted


def test_a_rewind_to_the_edge_of_a_chunk_needs_nothing_that_has_gone():
    context = decoded(Context(tiny_model("llama4", chunk=4), n_seq_max=1, n_ubatch=1, poison=True), a=14)
    context.memory.seq_rm(0, 4)
    assert (context.memory.seq_pos_min(0), context.memory.seq_pos_max(0)) == (3, 3)
    batch = Batch.of({0: [1]})
    assert np.allclose(context.decode(batch), decoded(Context(context.model), a=4).decode(batch), atol=3e-5)
