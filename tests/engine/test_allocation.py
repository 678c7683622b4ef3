import itertools
import tracemalloc

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import BackendError, Batch, Blueprint, Context
from kvengine.ext import ALIGNMENT, Storage, allocate, bytes_needed, get_backend, simulated_backend


def declared(device):
    return [
        Storage("a", (3, 5)),
        Storage("b", (7,), np.int8, device),
        Storage("c", (33,), np.float16),
        Storage("d", (2,), "f4", device),
    ]


def test_one_aligned_buffer_a_backend_of_exactly_the_announced_size():
    tensors = declared(simulated_backend())
    assert not any(hasattr(tensor, "array") for tensor in tensors)
    assert bytes_needed(tensors) == {"cpu": 64 + 128, "simulated": 64 + 64}
    buffers = allocate(tensors)
    assert {name: buffer.nbytes for name, buffer in buffers.items()} == bytes_needed(tensors)
    a, c = tensors[0].array, tensors[2].array
    assert (a.shape, c.dtype) == ((3, 5), np.float16)
    assert a.ctypes.data % ALIGNMENT == c.ctypes.data % ALIGNMENT == 0
    assert np.shares_memory(a, buffers["cpu"])
    assert not np.shares_memory(a, c)


@pytest.mark.parametrize(("fill", "as_integer"), [(0, 0), (3, 3), (np.nan, -1)])
def test_the_fill_reaches_every_type(fill, as_integer, backend):
    allocate(tensors := declared(get_backend(backend)), fill=fill)
    for tensor in tensors:
        wanted = np.full(tensor.shape, as_integer if tensor.dtype == np.int8 else fill)
        assert np.array_equal(tensor.backend.download(tensor.array), wanted, equal_nan=True)


def test_nothing_is_allocated_if_one_backend_lacks_the_room():
    tensors = declared(simulated_backend(capacity=100))
    with pytest.raises(BackendError, match="128 bytes are needed on simulated, which has 100"):
        allocate(tensors)
    assert not any(hasattr(tensor, "array") for tensor in tensors)


def test_memory_is_reported_by_part_and_backend_without_allocating():
    tracemalloc.start()
    needed = Blueprint(tiny_model("granitehybrid"), n_ctx=2**20, backend="simulated", n_gpu_layers=1).memory_needed()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert needed["kv"] == {"cpu": 2**20 * 2 * 2 * 16 * 4}
    assert {part: set(sizes) for part, sizes in needed.items() if part != "kv"} == {
        part: {"cpu", "simulated"} for part in ("weights", "state", "compute")
    }
    assert peak < needed["kv"]["cpu"] / 10  # only the table of cells


def test_a_context_takes_exactly_what_it_reported():
    model = tiny_model("gemma3")
    total = sum(sizes["simulated"] for sizes in Blueprint(model, backend="simulated").memory_needed().values())
    Context(model, backend=simulated_backend(capacity=total)).decode(Batch.of({0: range(40), 1: [1]}))
    with pytest.raises(BackendError, match=f"{total:,} bytes are needed"):
        Context(model, backend=simulated_backend(capacity=total - 1))


def test_compute_buffers_are_reused_so_depth_costs_nothing():
    def compute(n_layer, **options):
        return Blueprint(tiny_model("llama", n_layer=n_layer), **options).memory_needed()["compute"]["cpu"]

    assert compute(8) <= 1.25 * compute(2)
    assert compute(8, keep_all=True) > 10 * compute(8)


def test_with_keep_all_no_two_nodes_overlap():
    plan = Blueprint(tiny_model("granitehybrid"), keep_all=True).plan
    spans = sorted(node.span for node in plan.nodes if node.kind == "op")
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize("arch", ["gemma3", "granitehybrid"])
@pytest.mark.parametrize("cache_type", ["f32", "q8_0"])
def test_poison_changes_no_bit(arch, cache_type, backend):
    def logits(poison):
        context = Context(tiny_model(arch), poison=poison, cache_type=cache_type, n_ubatch=4, backend=backend)
        context.decode(Batch.of({0: range(40), 1: range(5)}))
        context.memory.seq_rm(1)
        context.memory.seq_add(0, 38, None, 1)
        return context.decode(Batch.of({0: [1, 2], 1: [3]}))

    assert np.array_equal(logits(True), logits(False))


def test_poison_fills_fresh_and_freed_cells():
    context = Context(tiny_model("llama"), n_ctx=8, poison=True, keep_all=True)
    context.decode(Batch.of({0: range(8)}))
    context.memory.seq_rm(0, 1)
    context.decode(Batch.of({0: [1]}))
    assert np.isnan(context.tensor("blk.0.store")).all(axis=(1, 2)).tolist() == [False] * 2 + [True] * 6


def test_a_state_has_a_slot_for_each_promised_rewind_and_one_of_zeros():
    model = tiny_model("mamba2")
    slot = 4 * sum(np.prod(state.shape) for state in model.memory_spec.states)
    assert Blueprint(model, n_seq_max=3, n_rollback=4).memory_needed()["state"] == {"cpu": (3 * 5 + 1) * slot}
