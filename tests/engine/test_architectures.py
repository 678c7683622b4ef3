"""The built-in architectures: their names, their memories, and their hyperparameters."""

import ast
import inspect
import random
from pathlib import Path

import numpy as np
import pytest

import kvcheck
import kvengine
from kvengine.ext import Window, architectures, find_architecture

KINDS = {
    "kv": "llama qwen2 qwen3 qwen3moe phi3 gptneox gpt2 bloom deepseek2 qwen3vl",
    "iswa": "gemma2 gemma3 cohere2 gpt-oss llama4 gemma3n gemma4",
    "sparse": "deepseek32 glm-dsa",
    "recurrent": "mamba mamba2 rwkv7",
    "hybrid": "jamba granitehybrid falcon-h1 lfm2 lfm3 nemotron_h qwen3next qwen35 kimi-linear",
}
KIND_OF = {arch: kind for kind, names in KINDS.items() for arch in names.split()}
every_architecture = pytest.mark.parametrize("arch", KIND_OF)


def attention(arch, **hparams):
    return kvcheck.tiny_model(arch, **hparams).memory_spec.attention


def test_these_are_all_that_are_built_in():
    assert {a.name for a in architectures() if type(a).__module__.startswith("kvengine.")} == set(KIND_OF)


@every_architecture
def test_has_its_kind_of_memory(arch):
    assert kvcheck.tiny_model(arch).memory_spec.kind == KIND_OF[arch]


@every_architecture
def test_is_written_with_the_extension_api_alone(arch):
    path = Path(inspect.getfile(type(find_architecture(arch))))
    files = path.parent.glob("*.py") if path.name == "__init__.py" else [path]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("kv")} == {"kvengine.ext"}


@every_architecture
def test_passes_the_fuzzer(arch, backend):
    assert kvcheck.check("engine", arch, backend=backend, examples=4).tally.n_decodes > 10


@every_architecture
def test_any_mixture_of_drawn_values_is_a_model(arch):
    architecture, dice = find_architecture(arch), random.Random(0)
    menu = architecture.hparams.draws()
    assert menu
    for _ in range(30):
        drawn = {name: dice.choice(values) for name, values in menu.items() if dice.random() < 0.5}
        hparams = architecture.load_hparams(kvengine.ext.Source(drawn))
        assert {name: getattr(hparams, name) for name in drawn} == drawn
        assert architecture.create_memory(hparams).kind == KIND_OF[arch]


@every_architecture
def test_one_layer_alone_runs(arch):
    model = kvcheck.tiny_model(arch).only([1])
    assert np.isfinite(kvengine.Context(model).decode(kvengine.Batch.of({0: [1, 2, 3]}))).all()


def test_each_keeps_what_it_was_chosen_for():
    assert len(attention("gptneox")[0].rope.frequencies) * 2 == attention("gptneox")[0].key_width // 4
    assert kvcheck.tiny_model("gpt2").memory_spec.n_positions == 1024
    assert attention("bloom")[0].slopes == (2**-2, 2**-4, 2**-6, 2**-8)
    latent = attention("deepseek2")[0]
    assert (latent.n_head_kv, latent.key_width, latent.value_width, latent.rope.offset) == (1, 40, 32, 32)
    assert attention("gemma2")[0].softcap
    assert len({spec.rope for spec in attention("gemma3")}) == 2
    assert [spec.rope is None for spec in attention("cohere2")] == [False, False, False, True]
    assert [spec.window for spec in attention("llama4")] == [Window(8, chunked=True)] * 3 + [None]
    assert [spec.source for spec in attention("gemma3n")] == [None, None, 0, 1]
    assert [(spec.key_width, spec.source) for spec in attention("gemma4")] == [(16, None), (32, None), (16, 0), (32, 1)]
    assert [(spec.indexer.layer, spec.indexer.top_k) for spec in attention("glm-dsa")] == [(0, 4), (1, 4), (1, 4)]
    assert {*attention("qwen3vl")[0].rope.axes} == {*attention("qwen35")[0].rope.axes} == {0, 1, 2}
    both = kvcheck.tiny_model("falcon-h1").memory_spec
    assert {spec.layer for spec in both.attention} == {spec.layer for spec in both.states} == {0, 1}
    assert [spec.window for spec in attention("lfm3")] == [Window(8), None]
    assert [spec.window for spec in attention("lfm2", window=4)] == [Window(4)]


def test_each_rope_scaling_turns_keys_differently():
    kinds = ("none", "linear", "yarn", "llama3")
    assert len({attention("llama", rope_scaling=kind)[0].rope.frequencies for kind in kinds}) == len(kinds)


def test_a_position_past_the_learned_table_is_refused():
    context = kvengine.Context(kvcheck.tiny_model("gpt2", n_ctx_train=8))
    context.decode(kvengine.Batch.of({0: [1] * 8}))
    with pytest.raises(kvengine.Refused):
        context.decode(kvengine.Batch.of({0: [1]}))


@every_architecture
def test_is_found_by_either_spelling_in_any_case(arch):
    architecture = find_architecture(arch)
    assert architecture.name == arch
    assert find_architecture(arch.upper()) is find_architecture(architecture.hf_type.title()) is architecture


@pytest.mark.parametrize(
    ("typed", "meant"), [("lama", "llama"), ("Qwen3_nxt", "qwen3_next"), ("deepseek", "deepseek2"), ("rwkv-8", "rwkv7")]
)
def test_a_near_miss_gets_suggestions(typed, meant):
    with pytest.raises(kvengine.ModelError, match=rf"Did you mean [^?]*\b{meant}\b"):
        find_architecture(typed)


def test_the_width_and_the_heads_follow_each_other_where_they_must():
    assert kvcheck.tiny_model("qwen2", head_dim=32).hparams.n_embd == 128
    assert kvcheck.tiny_model("qwen2", n_embd=32).hparams.head_dim == 8
    assert kvcheck.tiny_model("qwen3", head_dim=32).hparams.n_embd == 64


@pytest.mark.parametrize(
    ("arch", "hparams", "cause"),
    [
        ("llama", {"n_heads": 2}, "Did you mean n_head"),
        ("llama", {"window": 4}, "unknown hyperparameter 'window'.*choices are: .*rope_base"),
        ("llama", {"n_head": 3}, r"n_head \(3\) must be a multiple of n_head_kv \(2\)"),
        ("llama", {"n_layer": 0}, "n_layer must be between 1 and"),
        ("llama", {"rope_base": float("nan")}, "rope_base must be between"),
        ("llama", {"rope_scaling": "yarm"}, "Did you mean yarn.*linear, llama3, none, yarn"),
        ("qwen2", {"rope_scaling": "llama3"}, "choices are: linear, none, yarn"),
        ("qwen2", {"n_head": "four"}, "n_head must be a whole number"),
        ("qwen2", {"n_embd": 64, "head_dim": 32}, "n_embd must be 128.*n_head times head_dim"),
        ("qwen3moe", {"n_expert_used": 3}, r"from 1 to n_expert \(2\)"),
        ("gptneox", {"rope_fraction": 0.2}, "must be a positive, even number"),
        ("gpt2", {"n_head_kv": 2}, "a key head for each query head"),
        ("gemma2", {"tied": False}, "no output weights"),
        ("gemma3n", {"n_layer_kv": 3}, "multiple of window_period"),
        ("glm-dsa", {"index_layers": [1]}, "must name layer 0"),
        ("qwen3vl", {"rope_sections": [4, 4, 4]}, "share the 8 rotated pairs"),
        ("jamba", {"attention_layers": [3]}, "below n_layer"),
        ("nemotron_h", {"attention_layers": 2, "mlp_layers": 2}, "layer 2 is in both"),
        ("lfm3", {"window_layers": [0]}, "among attention_layers"),
        ("mamba2", {"n_group": 3}, "multiple of n_group"),
    ],
)
def test_an_impossible_value_names_its_cause(arch, hparams, cause):
    with pytest.raises(kvengine.ModelError, match=cause):
        kvcheck.tiny_model(arch, **hparams)


@every_architecture
def test_any_small_value_gives_a_model_that_runs_or_a_clear_error(arch):
    dice, n_built = random.Random(arch), 0
    numbers = [name for name, value in vars(kvcheck.tiny_model(arch).hparams).items() if type(value) is int]
    for name in numbers:
        try:
            model = kvcheck.tiny_model(arch, **{name: dice.choice((1, 2, 3, 6))})
        except kvengine.ModelError:
            continue
        assert np.isfinite(kvengine.Context(model, n_ctx=8).decode(kvengine.Batch.of({0: [1]}))).all(), name
        n_built += 1
    assert n_built > len(numbers) // 3
