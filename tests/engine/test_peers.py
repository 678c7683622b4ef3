"""The engine's arithmetic, pinned against other engines on the same weights.

With KVCHECK_SWEEP=1, every value that the fuzzer draws is compared on its own and in many mixtures.
"""

import os
import random

import numpy as np
import pytest

import kvcheck
import kvengine
from kvengine.ext import architectures, find_architecture
from tools.record_peers import TOKENS, mlx_lm_logits, transformers_logits

SWEEP = bool(os.environ.get("KVCHECK_SWEEP"))
NAMES = [a.name for a in architectures() if type(a).__module__.startswith("kvengine.")]
EXACT = 2e-5
HALF = 5e-3  # llama.cpp takes GELU from a half-precision table

# What the fuzzer does not draw, because it has no bearing on a cache or makes the logits jump.
UNDRAWN = [
    ("llama", {"tied": True, "rope_scaling": "llama3", "rope_factor": 8.0, "n_ctx_unscaled": 64}),
    ("llama", {"rope_scaling": "yarn", "rope_factor": 8.0, "n_ctx_unscaled": 1024}),
    ("gptneox", {"parallel": False, "rope_scaling": "yarn"}),
    ("qwen3moe", {"n_expert": 4}),
    ("deepseek2", {"n_expert": 4, "q_rank": 0, "n_expert_shared": 2, "value_dim": 24}),
    ("gpt-oss", {"n_expert": 4}),
    ("llama4", {"n_expert": 4, "n_expert_used": 1, "expert_period": 1}),
    ("jamba", {"n_expert": 4}),
    ("jamba", {"n_expert": 1}),
    ("granitehybrid", {"n_expert": 0}),
    ("falcon-h1", {"ssm_norm": False, "ssm_head_dim": 8, "key_factor": 0.4, "attention_in_factor": 1.5}),
    ("qwen3next", {"n_expert": 4}),
    ("lfm2", {"window": 4}),
    ("glm-dsa", {"n_expert": 4, "n_layer": 4, "index_layers": (0, 2)}),
    ("gemma4", {"double_ff": True, "n_embd_by_layer": 0, "tied": False}),
]
FOLDER_ONLY = [
    ("gpt-oss", {"yarn_rounded": False}),
    ("gptneox", {"exact_gelu": True}),
    ("phi3", {"window": 4}),
    ("llama4", {"qk_norm": False}),
    (
        "gemma3n",
        {
            "n_embd_by_layer": 8,
            "laurel_rank": 4,
            "n_vocab_text": 260,
            "n_layer_kv": 10,
            "window_period": 5,
            "n_layer": 15,
        },
    ),
]


def variants(arch):
    menu = {name: values[1:] for name, values in find_architecture(arch).hparams.draws().items()}
    dice = random.Random(arch)
    yield {}
    yield {name: values[-1] for name, values in menu.items()}
    if SWEEP:
        yield from ({name: value} for name, values in menu.items() for value in values)
        yield from ({name: dice.choice(v) for name, v in menu.items() if dice.random() < 0.6} for _ in range(8))


def models(without=(), more=()):
    pairs = [*((arch, hparams) for arch in NAMES for hparams in variants(arch)), *UNDRAWN, *more]
    return [pytest.param(*pair, id=f"{pair[0]} {pair[1]}") for pair in pairs if pair[0] not in without]


def engine_logits(model, batch=None):
    return kvengine.Context(model, n_ctx=64, n_seq_max=1).decode(batch or kvengine.Batch.of({0: TOKENS}))


def assert_close(got, wanted, limit, record_property):
    errors = np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    record_property("error", float(errors.max()))
    assert errors.max() < limit


def llama_cpp_logits(model, batch):
    session = kvcheck.load_target("llama.cpp").open(model, kvcheck.ContextOptions(n_ctx=256, n_seq_max=1, n_ubatch=32))
    try:
        return session.decode(batch)
    finally:
        session.close()


def batch_from(start):
    n = len(TOKENS)
    return kvengine.Batch(TOKENS, [(0,)] * n, list(range(start, start + n)), [True] * n)


def limit_in_llama_cpp(model):
    return HALF if any(node.op == "gelu" for node in kvengine.Blueprint(model).plan.nodes) else EXACT


@pytest.mark.needs("transformers")
@pytest.mark.parametrize(("arch", "hparams"), models(without={"rwkv7"}, more=FOLDER_ONLY))
def test_logits_match_transformers(arch, hparams, tmp_path, record_property):
    model = kvcheck.tiny_model(arch, **hparams)
    model.save(tmp_path)
    assert_close(engine_logits(model), transformers_logits(tmp_path)[1], EXACT, record_property)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("arch", sorted(set(NAMES) - {"rwkv7"}))
def test_a_folder_that_transformers_saved_is_read(arch, tmp_path, record_property):
    kvcheck.tiny_model(arch).save(tmp_path / "ours")
    peer, wanted = transformers_logits(tmp_path / "ours")
    peer.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    assert_close(engine_logits(kvengine.Model.load(tmp_path / "theirs")), wanted, EXACT, record_property)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize(
    ("arch", "hparams"), [("qwen3vl", {}), ("qwen3vl", {"rope_sections": (5, 2, 1)}), ("qwen35", {})]
)
def test_an_image_matches_transformers(arch, hparams, tmp_path, record_property):
    import torch

    (model := kvcheck.tiny_model(arch, **hparams)).save(tmp_path)
    embeddings = model.weights["token_embd.weight"][TOKENS[:11]]
    embeddings[2:8] = np.random.default_rng(0).normal(size=(6, 64))
    places = [None, None, *(divmod(i, 3) for i in range(6)), None, None, None]
    positions = [0, 1, *[2] * 6, 5, 6, 7]
    patches = [place and kvengine.Patch(row, *place) for row, place in zip(embeddings, places, strict=True)]
    got = engine_logits(model, kvengine.Batch(TOKENS[:11], [0] * 11, positions, patches=patches))
    axes = torch.tensor(positions) + torch.tensor([(0, *(place or (0, 0))) for place in places]).T
    with torch.no_grad():
        peer = transformers_logits(tmp_path)[0]
        wanted = peer(inputs_embeds=torch.tensor(embeddings)[None], position_ids=axes[:, None], use_cache=False).logits
    assert_close(got, wanted[0].numpy(), EXACT, record_property)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize(("arch", "hparams"), models(without={"lfm3", "deepseek32"}))
def test_logits_match_llama_cpp(arch, hparams, record_property):
    dense = {"top_k": 64} if arch == "glm-dsa" else {}  # this build has no indexer
    model = kvcheck.tiny_model(arch, **{**hparams, **find_architecture(arch).llama_cpp_pins, **dense})
    got, wanted = engine_logits(model), llama_cpp_logits(model, batch_from(0))
    assert_close(got, wanted, limit_in_llama_cpp(model), record_property)


@pytest.mark.needs("llama.cpp")
def test_llama4_matches_llama_cpp_across_its_fixed_chunk(record_property):
    model = kvcheck.tiny_model("llama4", **find_architecture("llama4").llama_cpp_pins)
    batch = batch_from(8192 - 24)
    wanted = llama_cpp_logits(model, batch)
    assert_close(engine_logits(model, batch), wanted, 2e-3, record_property)  # its angles are float32
    assert np.linalg.norm(engine_logits(model) - wanted) > 0.1 * np.linalg.norm(wanted)


# mlx-lm has no module for the first six as text models, reads gpt-oss only quantised, has no window in gemma2, and no
# shared indexers in glm-dsa.
NOT_IN_MLX = {"bloom", "gemma3n", "lfm3", "llama4", "qwen35", "qwen3vl", "glm-dsa", "gpt-oss", "gemma2"}


@pytest.mark.needs("mlx-lm")
@pytest.mark.parametrize("arch", sorted(set(NAMES) - NOT_IN_MLX) if SWEEP else ["rwkv7", "llama", "gemma3", "mamba2"])
def test_logits_match_mlx_lm(arch, tmp_path, record_property):
    menu = find_architecture(arch).hparams.draws()
    model = kvcheck.tiny_model(arch, **({"rope_base": 100.0} if "rope_base" in menu else {}))
    model.save(tmp_path)
    assert_close(engine_logits(model), mlx_lm_logits(tmp_path), EXACT, record_property)
