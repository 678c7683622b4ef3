"""Fusing saves launches, and changes neither results nor the names and places of nodes."""

from types import SimpleNamespace

import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import BackendError, Batch, Blueprint, Context, Model
from kvengine.ext import (
    SIMULATED_FUNCTIONS,
    DeviceBackend,
    Op,
    architectures,
    find_architecture,
    fused,
    simulated_backend,
    to_backend,
)

BATCH, TOKEN = Batch.of({0: [1, 2, 3, 4, 5], 1: [6, 7]}), Batch.of({0: [8]})
BUILT_IN = [a.name for a in architectures() if type(a).__module__.startswith("kvengine.")]


def logits(model, **options):
    context = Context(model, poison=True, **options)
    return np.concatenate([context.decode(BATCH), context.decode(TOKEN)])


def same(got, wanted):
    return np.linalg.norm(got - wanted) < 1e-5 * np.linalg.norm(wanted)


def are_joined(model, backend, *names):
    """Whether these nodes of the first layer lie in one span, which holds them all."""
    plan = Blueprint(model, backend=backend, n_ubatch=16).plan
    nodes = [node for node in plan.nodes if node.name.removeprefix("blk.0.") in names]
    (start, end), *others = {node.span for node in nodes}
    return not others and end - start == sum(16 * 4 * np.prod(node.shape[1:]) for node in nodes)


@pytest.mark.parametrize(("arch", "launches"), [("llama", 53), ("gemma3", 208), ("mamba2", 49), ("granitehybrid", 112)])
def test_a_token_takes_no_more_launches_than_the_figures_say(arch, launches):
    context = Context(tiny_model(arch), backend="simulated")
    context.decode(BATCH)
    before = context.traffic()
    context.decode(TOKEN)
    assert 0 < (context.traffic() - before).launches <= launches


@pytest.mark.parametrize("arch", BUILT_IN)
def test_fused_nodes_compute_what_separate_ones_do(arch, backend):
    assert same(logits(tiny_model(arch), backend=backend), logits(tiny_model(arch), keep_all=True))


@pytest.mark.parametrize("arch", ["llama", "qwen2"])
def test_projections_of_one_input_are_joined_with_and_without_biases(arch, backend):
    assert are_joined(tiny_model(arch), backend, "attn_q", "attn_k", "attn_v")
    assert are_joined(tiny_model(arch), backend, "ffn_gate", "ffn_up")


@pytest.mark.parametrize("arch", ["llama", "phi3"])
def test_queries_and_keys_are_rotated_together(arch, backend):
    assert are_joined(tiny_model(arch), backend, "rope", "rope-2")


@pytest.mark.parametrize("pattern", ["blk.0.attn_k", "blk.0.attn_k*", "blk.0.attn_[qk]*", "blk.0.rope", "blk.0.silu"])
def test_a_pin_parts_what_would_be_fused(pattern):
    model = tiny_model("llama")
    assert same(logits(model, backend="simulated", pin={pattern: "cpu"}), logits(model))


def test_weights_with_padding_between_them_are_not_joined(backend):
    model = tiny_model("llama", n_embd=6, n_ff=5, head_dim=2)
    assert not are_joined(model, backend, "ffn_gate", "ffn_up")
    assert same(logits(model, backend=backend), logits(model, keep_all=True))


def test_a_node_is_not_put_off_until_its_input_is_overwritten(backend):
    clear = Op("clear", lambda xp, out, x: (x.fill(0), out.fill(0)), writes=True)

    class Overwriting(type(find_architecture("llama"))):
        def build_graph(self, g, hp):
            x = super().build_graph(g, hp)
            return x * 2 + g.apply(clear, x)

    llama = tiny_model("llama")
    model = Model(Overwriting(), llama.hparams, lambda weight: llama.weights[weight.name])
    assert same(logits(model, backend=backend), 2 * logits(llama))


def test_a_device_whose_library_cannot_fuse_still_decodes():
    inner = simulated_backend().xp
    xp = SimpleNamespace(**{name: getattr(inner, name) for name in SIMULATED_FUNCTIONS})
    model = tiny_model("granitehybrid")
    assert same(logits(model, backend=DeviceBackend("plain", xp, available=lambda: None)), logits(model))


def test_a_fused_function_is_one_launch():
    device = simulated_backend()
    x = to_backend(device, np.array([[1, 2]], np.float32))
    total = fused(lambda xp, x, by: xp.sum(x * x * by + 1, axis=-1))(device.xp, x, 3)
    assert (device.traffic().launches, device.download(total).tolist()) == (1, [17])


@pytest.mark.parametrize("function", [lambda xp, x: xp.matmul(x, x), lambda xp, x: x[0], lambda xp, x: x.sum()])
def test_the_simulated_device_fuses_only_what_cupy_makes_one_kernel_of(function):
    device = simulated_backend()
    with pytest.raises(BackendError, match="cannot be part of a fused kernel"):
        fused(function)(device.xp, to_backend(device, np.ones((2, 2), np.float32)))


def fused_calls(device):
    """Each function that the built-in architectures fuse, once for each mixture of argument types."""
    calls, fuse = {}, device.xp.fuse

    def recording(kernel_name):
        def decorate(function):
            def launch(*arguments):
                kinds = tuple((type(x), getattr(x, "ndim", None)) for x in arguments)
                calls[function, kinds] = (kernel_name, function, arguments)
                return fuse(kernel_name=kernel_name)(function)(*arguments)

            return launch

        return decorate

    device.xp.fuse = recording
    for arch in BUILT_IN:
        logits(tiny_model(arch), backend=device)
    return list(calls.values())


def traced_by_cupy():
    """CuPy traces a function before it asks for a card, so arrays that own no memory will do."""
    import cupy

    device = simulated_backend()
    calls = fused_calls(device)
    vars(device.xp).update({name: getattr(cupy, name) for name in SIMULATED_FUNCTIONS})
    nowhere = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(512, 2**20, None, 0), 0)
    for name, function, arguments in calls:
        kernel = cupy.fuse(kernel_name=name)(function)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            kernel(*(cupy.ndarray(x.shape, x.dtype, nowhere) if hasattr(x, "get") else x for x in arguments))
        yield kernel


@pytest.mark.needs("cupy")
def test_cupy_makes_one_kernel_of_each_fused_function_without_a_card():
    import cupy

    if cupy.is_available():
        pytest.skip("the card runs these kernels in the other tests")
    kernels = list(traced_by_cupy())
    assert len(kernels) > 40
    assert [kernel.name for kernel in kernels if len(kernel._memo) != 1 or kernel.new_fusion] == []
