import dataclasses
import random
import shutil

import gguf
import pytest

import kvcheck
import kvengine
from kvcheck.commands import call
from kvcheck.ext.llama_cpp import Library, find_build, read_header
from kvcheck.generate.choices import SeededChoices
from kvcheck.generate.memory_cases import draw_setup
from kvcheck.generate.recipe import Recipe
from kvcheck.models import building, long_tail
from kvcheck.models.gguf import library, model as gguf_model
from kvcheck.models.gguf.header import Header, read_gguf_header
from kvcheck.models.gguf.mend import mended
from kvcheck.models.hf import library as hf_library, mlx_model
from kvengine import ModelError
from kvengine.ext import Window, architectures
from tests.damage import is_refused, little_memory, mutated, odd_gguf_keys

needs_llama_cpp = pytest.mark.needs("llama.cpp")


@pytest.fixture
def without_llama_cpp(monkeypatch):
    for module in (long_tail, gguf_model):
        monkeypatch.setattr(module, "default_build", lambda: None)


@pytest.fixture
def big_header(tmp_path):
    """A 30B mixture of experts, cut off after its header. Its heads are as wide as its experts are many."""
    writer = gguf.GGUFWriter(path := tmp_path / "Big.gguf", "qwen3moe")
    sizes = {"block_count": 48, "context_length": 40960, "embedding_length": 2048, "feed_forward_length": 6144}
    sizes |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 512}
    sizes |= {f"attention.{k}": n for k, n in (("head_count", 32), ("head_count_kv", 4))}
    for key, value in (sizes | {"attention.key_length": 128, "attention.value_length": 128}).items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    layer = {"attn_q": (4096, 2048), "attn_k": (512, 2048), "attn_v": (512, 2048), "attn_output": (2048, 4096)}
    layer |= {"attn_norm": (2048,), "ffn_norm": (2048,), "attn_q_norm": (128,), "attn_k_norm": (128,)}
    layer |= {"ffn_gate_inp": (128, 2048), "ffn_down_exps": (128, 2048, 512)}
    layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (128, 512, 2048))
    shapes = {"token_embd": (151936, 2048), "output": (151936, 2048), "output_norm": (2048,)}
    for name, shape in (
        shapes | {f"blk.{i}.{name}": shape for i in range(48) for name, shape in layer.items()}
    ).items():
        writer.add_tensor_info(f"{name}.weight", shape, "float16", 0, gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


def test_a_header_alone_is_shrunk_without_llama_cpp(big_header, without_llama_cpp, tmp_path):
    building.build_model("qwen3_moe", {"like": str(big_header)}).save(path := tmp_path / "tiny.gguf")
    tiny = read_gguf_header(path)
    keys = ("block_count", "attention.head_count", "attention.head_count_kv", "expert_count", "expert_used_count")
    assert [tiny.metadata[key] for key in keys] == [2, 8, 2, 2, 2]
    assert tiny.tensors["blk.1.ffn_down_exps.weight"] == (2, 128, 32)
    assert tiny.tensors["blk.1.attn_k.weight"] == (32, 128)
    assert path.stat().st_size < 2e6


@pytest.mark.parametrize(
    "arch", ["llama", "gemma3", "mamba2", "granitehybrid", "deepseek2", "qwen3next", "gpt-oss", "rwkv7"]
)
def test_a_shrunk_file_keeps_its_memory_and_loads(arch, without_llama_cpp, tmp_path):
    source = kvcheck.tiny_model(arch)
    source.save(tmp_path / "source.gguf")
    like = building.build_model(arch, {"like": str(tmp_path / "source.gguf")})
    like.save(tmp_path / "tiny.gguf")
    loaded = kvengine.Model.load(tmp_path / "tiny.gguf")
    assert loaded.memory_spec.kind == like.memory_spec.kind == source.memory_spec.kind


@pytest.mark.parametrize("length", [6, 30, 700, 20000])
def test_a_header_that_is_cut_short_is_an_error(big_header, length):
    big_header.write_bytes(big_header.read_bytes()[:length])
    with pytest.raises(ModelError, match="truncated or damaged"):
        building.arch_like(big_header)


def shrink(source):
    gguf_model.TinyGgufModel.like(source, 0, {}).save(source.with_name("tiny.gguf"))


@pytest.mark.parametrize("arch", ["jamba", "gemma3", "deepseek2", "qwen3next"])
@pytest.mark.parametrize("use", [shrink, gguf_model.GgufFile])
def test_any_number_in_a_header_is_used_or_refused(arch, use, without_llama_cpp, tiny_model_path, tmp_path):
    path, dice = shutil.copy(tiny_model_path(arch, n_vocab=32), tmp_path / "a.gguf"), random.Random(0)
    with little_memory():
        refusals = [is_refused(use, path) for _ in range(4) for _ in odd_gguf_keys(path, arch, dice)]
    assert 0 < sum(refusals) < len(refusals)


def test_a_mutated_header_is_shrunk_or_refused(big_header, without_llama_cpp):
    data, dice, refusals = big_header.read_bytes(), random.Random(0), []
    for _ in range(60):
        big_header.write_bytes(mutated(data, dice, 600))
        refusals.append(is_refused(shrink, big_header))
    assert 0 < sum(refusals) < len(refusals)


def test_without_the_libraries_the_listing_says_how_to_get_more(without_llama_cpp, monkeypatch, capsys):
    monkeypatch.setattr(hf_library, "causal_types", tuple)
    monkeypatch.setattr(mlx_model, "own_types", tuple)
    assert call("listing", {"as_json": False, "lib": None}) == 0
    *rows, transformers, llama_cpp, mlx_lm = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == len(architectures())
    assert "pip install '.[transformers]'" in transformers
    assert "--lib" in llama_cpp
    assert "pip install '.[mlx]'" in mlx_lm
    for name, source in (("opt", "transformers"), ("command-r", r"llama\.cpp")):
        with pytest.raises(ModelError, match=f"comes from {source}, which is missing"):
            building.canonical_name(name)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("arch", "memory", "rounding"),
    [("Command_R", "kv", "f32"), ("starcoder2", "kv", "f16"), ("olmo2", "iswa", "f32"), ("lfm2moe", "hybrid", "f32")],
)
def test_an_architecture_of_llama_cpp_is_built_and_agrees_with_itself(arch, memory, rounding):
    model = building.build_model(arch, {"format": "gguf"})
    assert (model.memory_spec.kind, model.rounding) == (memory, rounding)
    assert long_tail.recorded("gguf")[model.arch] == memory
    ops = (kvcheck.Decode((kvcheck.Feed((0,), tuple(range(12))),)), kvcheck.SeqCp(0, 1))
    outcome = kvcheck.run_case(kvcheck.load_target("llama.cpp"), kvcheck.Case(arch, ops, {"format": "gguf"}))
    assert (outcome.failure, outcome.unsupported) == (None, None)
    assert outcome.tally.n_decodes > 1


@needs_llama_cpp
def test_a_model_like_a_header_is_fuzzed(big_header):
    result = kvcheck.find_faults("llama.cpp", "qwen3moe", like=str(big_header), examples=1, length=1)
    assert (result.oracle, result.verdict) == ("self-replay", "passed")


@needs_llama_cpp
def test_a_real_file_is_opened_with_the_window_and_the_rounding_that_it_has(tmp_path):
    building.build_model("olmo2", {"window": 5, "rope.freq_base": 500}).save(path := tmp_path / "x.gguf", dtype="q8_0")
    model = building.open_model(path)
    assert (model.arch, model.memory_spec.windows, model.rounding) == ("olmo2", (Window(5),), "q8_0")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        ("olmo", {"blok_count": 3}, "Did you mean block_count"),
        ("olmo", {"feed_forward_length": "wide"}, "must be a whole number"),
        ("olmo", {"n_head_kv": 3}, "does not run this olmo: .*GGML_ASSERT.*--set can change: .*epsilon"),  # it aborts
        ("olmo", {"widen": 0}, "widen must be a whole number from 1"),
        ("olmo", {"feed_forward_length": 0}, r"tensor blk.0.ffn_\w+.weight would have the shape .*key for its size"),
        ("modern-bert", {}, "it is an encoder"),
    ],
)
def test_bad_input_names_its_cause(arch, settings, message):
    with pytest.raises(ModelError, match=message):
        building.build_model(arch, {"format": "gguf", **settings})


@needs_llama_cpp
def test_a_build_is_a_value_that_needs_no_environment_variable(monkeypatch, tmp_path):
    lib = kvcheck.load_target("llama.cpp").build.library
    monkeypatch.setenv("KVCHECK_LLAMA_CPP", str(tmp_path / "nowhere"))
    assert kvcheck.find_faults("llama.cpp", "command-r", lib=lib, examples=1, length=1).tally.n_decodes
    (path := tmp_path / "case.json").write_text(
        '{"arch": "command-r", "ops": [{"op": "decode", "tokens": {"0": [1]}}]}'
    )
    assert kvcheck.replay(path, "llama.cpp", lib=lib).tally.n_decodes == 3


@pytest.mark.parametrize(
    ("error", "metadata", "types"),
    [
        ("key not found in model: new.mixer.norm_epsilon", {"mixer.norm_epsilon": 1e-5}, {}),
        ("array key not found in model: new.mixer.types", {"mixer.types": [1, 1]}, {}),
        ("key new.mixer.gain has wrong type u32 but expected type f32", {}, {"mixer.gain": "f32"}),
        ("new.mixer.primes has wrong array element type i32", {}, {"mixer.primes": "u64"}),
    ],
)
def test_a_key_that_nobody_has_seen_gets_a_value_and_a_type(error, metadata, types):
    sizes = {"block_count": 2, "embedding_length": 64}
    assert mended(Header("new", sizes, {}), f"error: {error}", ()) == Header("new", sizes | metadata, {}, types)


@needs_llama_cpp
def test_a_file_that_llama_cpp_saved_is_opened_and_shrunk(tiny_model_path, tmp_path):
    """It has every key, with a zero or an empty list for those of other architectures."""
    lib = Library(build := find_build(), read_header(build.header))
    loaded = lib.llama_model_load_from_file(bytes(tiny_model_path("qwen3")), lib.llama_model_default_params())
    lib.llama_model_save_to_file(loaded, bytes(path := tmp_path / "saved.gguf"))
    lib.llama_model_free(loaded)
    assert [] in kvengine.ext.read_gguf_header(path).keys.values()
    for settings in ({"path": path}, {"like": path}):
        layers = building.build_model("qwen3", settings, build).memory_spec.attention
        assert [(layer.key_width, layer.value_width) for layer in layers] == [(16, 16)] * 2


@needs_llama_cpp
def test_a_variant_that_the_engine_lacks_is_left_to_llama_cpp(tmp_path):
    experts = {"expert_count": 2}
    gguf_model.TinyGgufModel.named("llama", 0, experts).save(path := tmp_path / "mixtral.gguf")
    with pytest.raises(ModelError, match="ffn_"):
        building.open_model(path)
    assert isinstance(building.open_model(path, find_build()), gguf_model.GgufFile)


@needs_llama_cpp
def test_a_split_file_is_checked_from_any_of_its_parts(tmp_path):
    building.build_model("olmo2", {"format": "gguf"}).save(whole := tmp_path / "whole.gguf")
    reader = gguf.GGUFReader(whole)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "olmo2", split_max_tensors=len(reader.tensors) - 4)
    for name, field in reader.fields.items():
        if name.startswith(("olmo2.", "tokenizer.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    last = tmp_path / "m-00002-of-00002.gguf"
    assert read_gguf_header(last) == read_gguf_header(whole)
    case = kvcheck.Case("olmo2", (kvcheck.Decode((kvcheck.Feed((0,), (1, 2, 3)),)),), {"path": str(last)})
    outcome = kvcheck.run_case(kvcheck.load_target("llama.cpp"), case)
    assert (outcome.failure, outcome.unsupported) == (None, None)
    last.unlink()
    with pytest.raises(ModelError, match=r"m-00002-of-00002.gguf: No such file"):
        read_gguf_header(tmp_path / "m-00001-of-00002.gguf")


@needs_llama_cpp
@pytest.mark.parametrize("arch", ["llama", "deepseek2", "glm-dsa"])
def test_a_q8_0_cache_that_is_asked_for_gets_heads_that_can_take_it(arch):
    target = kvcheck.load_target("llama.cpp")
    for seed in range(4):
        case = draw_setup(target, Recipe(arch, {"cache_type": "q8_0"}), SeededChoices(seed))
        assert case.context.cache_type == "q8_0"
        target.open(case.build_model(), case.context).close()


@pytest.mark.parametrize(("dtype", "version"), [("f16", None), ("q8_0", 2)])
def test_a_quantised_file_says_which_version_of_quantisation_it_has(dtype, version, tmp_path):
    kvcheck.tiny_model("llama").save(path := tmp_path / "x.gguf", dtype=dtype)
    assert kvengine.ext.read_gguf_header(path).keys.get("general.quantization_version") == version


def test_an_lfm3_file_with_the_older_name_of_its_last_norm_still_loads(monkeypatch, tmp_path):
    model = kvcheck.tiny_model("lfm3")
    keys = model.architecture.file_keys(model.hparams, "gguf")
    del keys["rope_freqs.weight"]
    with monkeypatch.context() as patch:
        patch.setattr(type(model.architecture), "gguf_names", {})
        patch.setattr(type(model.architecture), "file_keys", lambda *_: keys)
        model.save(tmp_path / "older.gguf")
    model.save(tmp_path / "newer.gguf")
    older, newer = (read_gguf_header(tmp_path / f"{name}.gguf").tensors.keys() for name in ("older", "newer"))
    assert (older - newer, newer - older) == ({"token_embd_norm.weight"}, {"output_norm.weight", "rope_freqs.weight"})
    for name in ("older", "newer"):
        assert kvengine.Model.load(tmp_path / f"{name}.gguf").fingerprint == model.fingerprint


@pytest.mark.needs("llama.cpp")
def test_a_completed_header_is_kept_until_it_is_damaged_or_the_build_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    asked, ask, build = [], library._ask, find_build()
    monkeypatch.setattr(library, "_ask", lambda *given, **named: asked.append(given) or ask(*given, **named))

    def written():
        library._completed.cache_clear()
        long_tail.named("olmo2", "gguf", 0, {}, build).save(tmp_path / "model.gguf")
        return (tmp_path / "model.gguf").read_bytes()

    assert (written(), len(asked)) == (first := written(), 1)
    assert len(asked) == 1
    [kept] = tmp_path.rglob("*.json")
    kept.write_text("{")
    assert (written(), len(asked)) == (first, 2)
    (other := tmp_path / "libllama.so").write_bytes(b"")
    before = library._cache_file(dataclasses.replace(build, library=other), "")
    other.write_bytes(b"built again")
    assert library._cache_file(dataclasses.replace(build, library=other), "") != before
