"""Models in the newest llama.cpp. It is loaded in another process, since this one may hold the pinned build."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import kvcheck
import kvengine
from kvcheck.ext.llama_cpp import find_build
from kvcheck.models import building, long_tail
from kvcheck.models.gguf import recipes
from kvcheck.models.gguf.model import TinyGgufModel
from kvcheck.oracle.tolerance import relative_errors
from kvengine.ext import architectures
from tools.count_long_tail import TOKENS, effect_of_selecting, llama_cpp_logits, load_target

pytestmark = pytest.mark.needs("newest-llama.cpp")


@pytest.fixture(scope="module")
def apart(newest_llama_cpp):
    """Calls a function there, with the build as its first argument."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, find_build(newest_llama_cpp), *arguments).result()


def errors_of_exact_architectures(build):
    target, errors = load_target("llama.cpp", lib=build.library), {}
    batch = kvengine.Batch(TOKENS, [(0,)] * len(TOKENS), list(range(len(TOKENS))), [True] * len(TOKENS))
    for name in (architecture.name for architecture in architectures()):
        capabilities = target.capabilities(kvcheck.tiny_model(name), kvcheck.ContextOptions())
        model = kvcheck.tiny_model(name, **capabilities.hparams)
        wanted = kvengine.Context(model, n_ctx=64, n_seq_max=1).decode(batch)
        error = relative_errors(llama_cpp_logits(model, TOKENS, build), wanted).max()
        errors[name] = error / {"f32": 1e-5, "f16": 5e-3}[capabilities.arithmetic.rounding]
    return errors


def test_each_exact_architecture_loads_and_gives_the_engines_logits(apart):
    assert {name: error for name, error in apart(errors_of_exact_architectures).items() if not error < 1} == {}


def checked(build, arch):
    model = building.build_model(arch, {"format": "gguf"}, build)
    ops = (kvcheck.Decode((kvcheck.Feed((0,), tuple(TOKENS)),)), kvcheck.SeqCp(0, 1), kvcheck.SeqRm(0, 30))
    case = kvcheck.Case(arch, ops, {"format": "gguf"}, kvcheck.ContextOptions(**model.options))
    outcome = kvcheck.run_case(load_target("llama.cpp", lib=build.library), case)
    return model.memory_classes, effect_of_selecting(model, build), outcome


@pytest.mark.parametrize(
    ("arch", "memory_class"),
    [
        ("glm-dsa", "kv_cache_dsa"),
        ("dots3note", "kv_cache_dsa_iswa"),
        ("deepseek4", "kv_cache_dsv4"),
        ("minimax-m3", "kv_cache_msa"),
        ("qwen4exp", "memory_hybrid_idx"),
    ],
)
def test_sparse_attention_selects_within_a_short_case_and_passes_it(apart, arch, memory_class):
    classes, effect, outcome = apart(checked, arch)
    assert memory_class in classes
    assert effect > 0.01
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.tally.n_decodes > 1


def test_an_architecture_without_a_recipe_is_built_as_its_relatives_are(newest_llama_cpp, monkeypatch):
    monkeypatch.setattr(recipes, "_TRAITS", ())
    build = find_build(newest_llama_cpp)
    assert "xing4_0" in long_tail.installed("gguf", build)
    [layer, _] = TinyGgufModel.named("xing4_0", 0, {}, build).memory_spec.attention
    assert (layer.n_head_kv, layer.key_width, layer.value_width) == (1, 24, 16)
