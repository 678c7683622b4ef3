"""Writing and reading GGUF files and Hugging Face folders, as they are really published."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import kvcheck
from kvengine import Batch, Context, Model, ModelError
from kvengine.ext import architectures

NAMES = [a.name for a in architectures() if type(a).__module__.startswith("kvengine.")]
TOKENS = list(range(40, 64))


def logits(model, tokens=TOKENS):
    return Context(model, n_ctx=len(tokens), n_seq_max=1).decode(Batch.of({0: tokens}))


def distance(got, wanted):
    return (np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


def republished(model, folder, config=lambda config: config, tensors=lambda tensors: tensors):
    model.save(folder)
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    file = folder / "model.safetensors"
    file.write_bytes(safetensors.numpy.save(tensors(safetensors.numpy.load(file.read_bytes()))))
    return folder


def without(*keys):
    return lambda mapping: {key: value for key, value in mapping.items() if key not in keys}


def llama_cpp(program, *arguments):
    library = kvcheck.load_target("llama.cpp").build.library
    found = next(filter(Path.exists, (library.with_name(program), library.parents[1] / "bin" / program)), None)
    if found is None:
        pytest.skip(f"this llama.cpp build has no {program}")
    subprocess.run([found, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize("name", ["model.gguf", "folder"])
@pytest.mark.parametrize("arch", NAMES)
def test_a_saved_model_loads_as_the_same(arch, name, tmp_path):
    drawn = {key: values[-1] for key, values in type(kvcheck.tiny_model(arch).hparams).draws().items()}
    for model in kvcheck.tiny_model(arch), kvcheck.tiny_model(arch, **drawn):
        model.save(tmp_path / name)
        assert distance(logits(Model.load(tmp_path / name)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("name", "dtype", "low", "high"),
    [
        ("a.gguf", "f16", 1e-4, 4e-3),
        ("a.gguf", "bf16", 1e-3, 3e-2),
        ("a.gguf", "q8_0", 1e-3, 6e-2),
        ("a", "f16", 1e-4, 4e-3),
        ("a", "bf16", 1e-3, 3e-2),
    ],
)
def test_narrow_weights_round_as_their_type_does(name, dtype, low, high, tmp_path):
    model = kvcheck.tiny_model("llama")
    model.save(tmp_path / name, dtype=dtype)
    assert low < distance(logits(Model.load(tmp_path / name)), logits(model)) < high


def test_llama3_scaling_passes_from_a_gguf_file_to_a_folder(tmp_path):
    model = kvcheck.tiny_model("llama", rope_scaling="llama3", rope_factor=8.0)
    model.save(tmp_path / "a.gguf")
    Model.load(tmp_path / "a.gguf").save(tmp_path / "folder")
    assert Model.load(tmp_path / "folder").hparams == model.hparams


def test_unusual_llama3_scaling_survives_in_a_gguf_file(tmp_path):
    model = kvcheck.tiny_model("llama", rope_scaling="llama3", fast_turns=2.0)
    model.save(tmp_path / "a.gguf")
    assert distance(logits(Model.load(tmp_path / "a.gguf")), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("arch", "hparams", "name", "cause"),
    [
        ("phi3", {"window": 4}, "a.gguf", "window must be 0.*gguf format has no key"),
        ("jamba", {"attention_layers": (1, 2)}, "folder", "must repeat with one period"),
    ],
)
def test_a_value_that_the_format_would_lose_is_refused(arch, hparams, name, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        kvcheck.tiny_model(arch, **hparams).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arch", "hparams", "dropped"),
    [
        ("llama", {"rope_scaling": "llama3", "rope_base": 500.0}, ["head_dim", "tie_word_embeddings"]),
        ("gemma3", {"rope_scaling": "linear"}, ["layer_types"]),
        ("gptneox", {"rope_fraction": 0.5, "rope_base": 500.0}, ["rope_theta", "partial_rotary_factor", "head_dim"]),
        ("deepseek2", {}, []),
        ("qwen3next", {}, ["layer_types"]),
    ],
)
def test_older_config_spellings_are_read(arch, hparams, dropped, tmp_path):
    model = kvcheck.tiny_model(arch, **hparams)
    assert Model.load(republished(model, tmp_path, without("rope_parameters", *dropped))).hparams == model.hparams


def test_prefixes_buffers_and_a_repeated_embedding_are_tolerated(tmp_path):
    def as_published(tensors):
        extras = {"transformer.h.0.attn.bias": np.ones((1, 1, 8, 8), bool), "lm_head.weight": tensors["wte.weight"]}
        return {f"transformer.{name}": array for name, array in tensors.items()} | extras

    model = kvcheck.tiny_model("gpt2")
    assert Model.load(republished(model, tmp_path, tensors=as_published)).fingerprint == model.fingerprint


def test_the_text_model_of_a_multimodal_folder_is_read(tmp_path):
    def wrapped(tensors):
        vision = {"vision_tower.vision_model.post_layernorm.weight": np.ones(4, np.float32)}
        return {f"language_model.{name}": array for name, array in tensors.items()} | vision

    model = kvcheck.tiny_model("gemma3")
    republished(model, tmp_path, lambda config: {"model_type": "gemma3", "text_config": config}, wrapped)
    assert distance(logits(Model.load(tmp_path)), logits(model)) < 1e-5


def test_shards_are_joined_and_a_missing_one_is_noticed(tmp_path):
    model = kvcheck.tiny_model("qwen3moe")
    model.save(tmp_path)
    tensors = list(safetensors.numpy.load((tmp_path / "model.safetensors").read_bytes()).items())
    (tmp_path / "model.safetensors").unlink()
    for i in range(3):
        safetensors.numpy.save_file(dict(tensors[i::3]), tmp_path / f"model-0000{i + 1}-of-00003.safetensors")
    assert Model.load(tmp_path).fingerprint == model.fingerprint
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelError, match="missing"):
        Model.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"hidden_act": "relu"}, {}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, "unknown rope_scaling 'longrope'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, {}, "beta_fast of 8"),
        ({"quantization_config": {}}, {}, "quantised folder"),
        ({"model_type": "bert"}, {}, "unknown architecture 'bert'"),
        ({}, {"model.layers.0.self_attn.q_proj.bias": np.ones(64, np.float32)}, "no use for 1 of the tensors"),
        ({}, {"lm_head.weight": np.ones((64, 288), np.float32)}, r"lm_head.weight has the shape \(64, 288\)"),
        ({}, {"model.norm.weight": np.ones(64, np.int32)}, "of type I32"),
    ],
)
def test_a_folder_that_would_compute_something_else_is_refused(config, tensors, cause, tmp_path):
    republished(kvcheck.tiny_model("llama"), tmp_path, lambda old: old | config, lambda old: old | tensors)
    with pytest.raises(ModelError, match=cause):
        Model.load(tmp_path)


@pytest.mark.needs("llama.cpp")
@pytest.mark.parametrize(("kind", "limit"), [("Q4_K_M", 0.5), ("Q6_K", 0.15), ("IQ4_NL", 0.5)])
def test_a_file_from_llama_quantize_is_read(kind, limit, tiny_model_path, tmp_path):
    wide = {"n_embd": 256, "n_ff": 256, "head_dim": 64, "n_layer": 1}  # a K-quant's block is 256 numbers
    llama_cpp("llama-quantize", tiny_model_path("llama", **wide), tmp_path / "q.gguf", kind, "1")
    model = Model.load(tmp_path / "q.gguf")
    for tensor in gguf.GGUFReader(tmp_path / "q.gguf").tensors:
        assert np.array_equal(model.weights[tensor.name], gguf.quants.dequantize(tensor.data, tensor.tensor_type))
    assert 1e-2 < distance(logits(model), logits(kvcheck.tiny_model("llama", **wide))) < limit


@pytest.mark.needs("llama.cpp")
def test_a_split_gguf_file_is_read(tiny_model_path, tmp_path):
    llama_cpp("llama-gguf-split", "--split-max-tensors", "8", tiny_model_path("llama"), tmp_path / "part")
    first, *_, last = sorted(tmp_path.iterdir())
    assert Model.load(first).fingerprint == kvcheck.tiny_model("llama").fingerprint
    last.unlink()
    with pytest.raises(ModelError, match=last.name):
        Model.load(first)


@pytest.mark.needs("hub", "transformers")
def test_real_gpt2_gives_transformers_logits(record_property):
    import huggingface_hub
    import torch
    import transformers

    files = ["config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=files)
    tokens = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]
    got = logits(Model.load(folder), tokens)
    with torch.no_grad():
        wanted = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].numpy()
    record_property("error", float(distance(got, wanted)))
    assert distance(got, wanted) < 1e-5
