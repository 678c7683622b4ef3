import numpy as np
import pytest

from kvcheck import tiny_model
from kvengine import Batch, Blueprint, Context, OptionError, first_difference
from kvengine.ext import simulated_backend

BATCH = Batch.of({0: [1, 2, 3, 4, 5], 1: [6, 7]})


def by_name(plan):
    return {node.name: node for node in (*plan.leaves, *plan.nodes)}


def agrees_with_the_cpu(context):
    return np.allclose(context.decode(BATCH), Context(context.model).decode(BATCH), atol=3e-5)


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba2", "granitehybrid"])
@pytest.mark.parametrize("n_gpu_layers", [0, 1, None])
def test_any_split_gives_the_cpus_logits(arch, n_gpu_layers, backend):
    assert agrees_with_the_cpu(Context(tiny_model(arch), backend=backend, n_gpu_layers=n_gpu_layers, poison=True))


def test_nodes_follow_their_weights_and_memory():
    plan = Blueprint(tiny_model("llama"), backend="simulated", n_gpu_layers=1).plan
    nodes = by_name(plan)
    assert [split.backend for split in plan.splits] == ["cpu", "simulated"]
    assert (nodes["blk.0.attn_q"].backend, nodes["blk.1.attn_q"].backend) == ("cpu", "simulated")
    assert nodes["blk.1.attn_q"].reason == "weight blk.1.attn_q.weight"
    assert nodes["blk.1.attention"].reason == "memory blk.1.cache_k"
    assert [copy.inputs for copy in plan.splits[1].copies] == [("blk.0.add-2",)]


def test_only_copies_read_across_backends():
    pin = {"blk.?.ffn_up*": "cpu", "*.cache_v": "cpu", "blk.2.ssm_in": simulated_backend("second")}
    context = Context(tiny_model("granitehybrid"), backend=simulated_backend(without=["silu"]), pin=pin)
    nodes = by_name(context.plan)
    for node in context.plan.nodes:
        sources = {nodes[name].backend for name in node.inputs if nodes[name].kind != "input"}
        assert (node.backend not in sources) if node.kind == "copy" else sources <= {node.backend}, node
    assert {split.backend for split in context.plan.splits} == {"cpu", "simulated", "second"}
    assert agrees_with_the_cpu(context)


def test_a_pinned_node_takes_its_view_along_and_gets_its_weight_copied():
    context = Context(tiny_model("llama"), backend="simulated", pin={"blk.0.attn_q": "cpu"})
    nodes = by_name(context.plan)
    assert (nodes["blk.0.attn_q"].backend, nodes["blk.0.attn_q"].reason) == ("cpu", "pinned")
    assert (nodes["blk.0.reshape"].backend, nodes["blk.0.reshape"].reason) == ("cpu", "view of blk.0.attn_q")
    assert nodes["blk.0.attn_q.weight@cpu"].kind == "copy"
    assert agrees_with_the_cpu(context)


@pytest.mark.parametrize("op", ["rms_norm", "attention", "rope"])
def test_an_op_that_the_backend_lacks_falls_back(op):
    context = Context(tiny_model("llama"), backend=simulated_backend(without=[op]), cache_type="q8_0")
    assert {(node.backend, node.reason) for node in context.plan.nodes if node.op == op} == {
        ("cpu", f"simulated lacks {op}")
    }
    assert np.allclose(context.decode(BATCH), Context(context.model, cache_type="q8_0").decode(BATCH), atol=2e-2)


def test_an_in_place_op_cannot_leave_its_memory():
    with pytest.raises(OptionError, match=r"lacks store, which writes blk\.0\.cache_k in place"):
        Blueprint(tiny_model("llama"), backend=simulated_backend(without=["store"]))


@pytest.mark.parametrize("pattern", ["blk.9.*", "blk.0.reshape"])
def test_a_pin_that_moves_nothing_is_an_error(pattern):
    with pytest.raises(OptionError, match="matches no weight"):
        Blueprint(tiny_model("llama"), pin={pattern: "cpu"})


@pytest.mark.parametrize("arch", ["llama", "gemma3", "mamba2", "granitehybrid"])
def test_a_decode_uploads_once_and_downloads_only_the_logits(arch, backend):
    context = Context(tiny_model(arch), backend=backend)
    context.decode(BATCH)
    before = context.traffic()
    logits = context.decode(Batch.of({0: [1]}))
    used = context.traffic() - before
    transfers = (used.uploads, used.downloads, used.synchronisations, used.downloaded_bytes)
    assert transfers == ((0, 0, 0, 0) if backend == "cpu" else (1, 1, 1, logits.nbytes))
    assert used.uploaded_bytes < 2048
    if backend == "simulated":
        assert 0 < used.launches < 4 * sum(node.kind != "view" for node in context.plan.nodes)


def test_every_nodes_result_can_be_read_for_the_whole_batch(backend):
    context = Context(tiny_model("granitehybrid"), keep_all=True, n_ubatch=2, backend=backend)
    logits = context.decode(BATCH)
    assert np.array_equal(context.tensor("token_embd"), context.model.weights["token_embd.weight"][list(BATCH.tokens)])
    projected = context.tensor("blk.1.attn_norm") @ context.model.weights["blk.1.attn_q.weight"].T
    assert np.allclose(context.tensor("blk.1.attn_q"), projected, atol=1e-5)
    assert np.array_equal(context.tensor(context.plan.nodes[-1].name), logits)
    with pytest.raises(OptionError, match=r"Did you mean blk\.1\.attn_q"):
        context.tensor("blk.1.attn_qq")


def test_results_are_not_readable_without_keep_all():
    with pytest.raises(OptionError, match="keep_all=True"):
        Context(tiny_model("llama")).tensor("token_embd")


def test_the_first_differing_node_is_named(backend):
    model, broken = tiny_model("granitehybrid"), simulated_backend()
    broken.xp.logaddexp = broken.xp.maximum
    assert first_difference(model, BATCH, backend) is None
    difference = first_difference(model, BATCH, broken)
    assert (difference.node, difference.op) == ("blk.0.softplus", "softplus")


def test_an_interrupted_decode_drops_only_its_own_sequences():
    device = simulated_backend()
    context = Context(tiny_model("llama"), backend=device)
    context.decode(BATCH)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    device.xp.exp = interrupt
    with pytest.raises(KeyboardInterrupt):
        context.decode(Batch.of({0: [1]}))
    assert [context.memory.seq_pos_max(seq) for seq in (0, 1)] == [-1, 1]
