"""A damaged or foreign file is refused with a `ModelError`, and before much is allocated."""

import json
import random
import shutil
import struct

import gguf
import pytest

from kvengine import Model, ModelError
from kvengine.ext import architectures
from tests.damage import ODD_VALUES, is_refused, little_memory, mutated, odd_gguf_keys

NAMES = [a.name for a in architectures() if type(a).__module__.startswith("kvengine.")]


@pytest.fixture(scope="module", autouse=True)
def _imported(tiny_model_path):
    for format in ("gguf", "hf"):
        Model.load(tiny_model_path("llama", format=format))


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "config.json"])
def test_a_truncated_file_is_refused(name, tiny_model_path, tmp_path):
    shutil.copytree(tiny_model_path("llama", format="hf"), tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny_model_path("llama"), tmp_path / "model.gguf")
    data, dice = (tmp_path / name).read_bytes(), random.Random(0)
    for length in [*range(30), *(int((len(data) - 2) ** dice.random()) for _ in range(40)), len(data) - 2]:
        (tmp_path / name).write_bytes(data[:length])
        assert is_refused(Model.load, tmp_path / name if name.endswith(".gguf") else tmp_path), length


def test_a_mutated_gguf_header_loads_or_is_refused(tiny_model_path, tmp_path):
    source, dice, refusals = tiny_model_path("jamba", n_vocab=32), random.Random(0), []
    data, end = source.read_bytes(), int(gguf.GGUFReader(source).data_offset)
    with little_memory():
        for _ in range(200):
            (tmp_path / "a.gguf").write_bytes(mutated(data, dice, end))
            refusals.append(is_refused(Model.load, tmp_path / "a.gguf"))
    assert sum(refusals) > 150


@pytest.mark.parametrize("arch", NAMES)
def test_any_number_in_a_gguf_key_loads_or_is_refused(arch, tiny_model_path, tmp_path):
    path = shutil.copy(tiny_model_path(arch, n_vocab=32), tmp_path / "a.gguf")
    assert sum(is_refused(Model.load, path) for _ in odd_gguf_keys(path, arch, random.Random(0))) > 0


@pytest.mark.parametrize("where", ["tensor count", "key count", "list length"])
def test_a_huge_count_is_refused_without_being_followed(where, tiny_model_path, tmp_path):
    data = tiny_model_path("llama").read_bytes()
    key = b"tokenizer.ggml.token_type"
    at = {"tensor count": 8, "key count": 16, "list length": data.index(key) + len(key) + 8}[where]
    (tmp_path / "a.gguf").write_bytes(data[:at] + struct.pack("<Q", 2**40) + data[at + 8 :])
    with little_memory(), pytest.raises(ModelError, match="a count of 1099511627776"):
        Model.load(tmp_path / "a.gguf")


def test_a_mutated_safetensors_header_loads_or_is_refused(tiny_model_path, tmp_path):
    shutil.copytree(tiny_model_path("jamba", format="hf"), tmp_path, dirs_exist_ok=True)
    data, dice, refusals = (tmp_path / "model.safetensors").read_bytes(), random.Random(0), []
    with little_memory():
        for _ in range(150):
            (tmp_path / "model.safetensors").write_bytes(mutated(data, dice, 8 + struct.unpack_from("<Q", data)[0]))
            refusals.append(is_refused(Model.load, tmp_path))
    assert sum(refusals) > 120


@pytest.mark.parametrize("arch", NAMES)
def test_any_value_in_a_config_loads_or_is_refused(arch, tiny_model_path, tmp_path):
    shutil.copytree(tiny_model_path(arch, format="hf", n_vocab=32), tmp_path, dirs_exist_ok=True)
    config, dice, refusals = json.loads((tmp_path / "config.json").read_text()), random.Random(arch), []
    for key in config:
        (tmp_path / "config.json").write_text(json.dumps(config | {key: dice.choice(ODD_VALUES)}))
        refusals.append(is_refused(Model.load, tmp_path))
    assert any(refusals)


@pytest.mark.parametrize("key", ["hidden_size", "vocab_size", "intermediate_size"])
def test_a_config_cannot_make_the_loader_allocate(key, tiny_model_path, tmp_path):
    shutil.copytree(tiny_model_path("llama", format="hf"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: 2**20}))
    with little_memory(), pytest.raises(ModelError, match="larger model than the tensors hold"):
        Model.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "opened", "cause"),
    [
        ({}, "a.gguf", "no such file"),
        ({"a.gguf": b"PK\x03\x04" + bytes(100)}, "a.gguf", "not a GGUF file"),
        ({"a.gguf": b"GGUF\0\0\0\3" + bytes(100)}, "a.gguf", "little-endian"),
        ({"a.gguf": b"GGUF\3" + bytes(100)}, "a.gguf", "names no architecture"),
        ({}, ".", "no config.json"),
        ({"config.json": b"[" * 100_000}, ".", "not valid JSON"),
        ({"config.json": b"[]"}, ".", "no model_type"),
        ({"config.json": b'{"model_type": "llama"}', "pytorch_model.bin": b"\x80"}, ".", "never opened"),
        ({"config.json": b'{"model_type": "llama"}', "model.safetensors": b"version https"}, ".", "damaged"),
    ],
)
def test_a_foreign_file_is_refused_with_its_cause(files, opened, cause, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        Model.load(tmp_path / opened)
