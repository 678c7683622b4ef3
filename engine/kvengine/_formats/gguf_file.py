"""GGUF files."""

import math
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.constants import GGMLQuantizationType as Quant, GGUFValueType as Value

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._formats.agreement import check_tensors, read_hparams
from kvengine._formats.contents import Contents
from kvengine._formats.gguf_header import read_gguf_header
from kvengine._formats.gguf_tensors import StoredTensor, map_tensors
from kvengine._formats.gguf_writer import gguf_writer
from kvengine._formats.tokenizer_files import add_to_gguf
from kvengine._spec.hparams import Source
from kvengine._spec.registry import find_architecture
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Role, Weight

_VALUE_TYPES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32, str: Value.STRING}
_DIVISORS = "rope_freqs.weight"  # a hyperparameter, though it is stored as a tensor
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def read(path: Path) -> Contents:
    keys, tensors = _read_shards(path)
    name = keys.get("general.architecture")
    if not isinstance(name, str):
        raise ModelError("the GGUF file names no architecture")
    architecture = find_architecture(name)
    own_names = {written: own for own, written in architecture.gguf_names.items()}
    tensors = {own_names.get(key, key): tensor for key, tensor in tensors.items()}
    values = {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}
    if (divisors := tensors.get(_DIVISORS)) and math.prod(divisors.shape) <= 4096:
        values[_DIVISORS] = tensors.pop(_DIVISORS).values().ravel().tolist()
    hp = read_hparams(architecture, Source(values, "gguf", {key: tensor.shape for key, tensor in tensors.items()}))
    shapes = {
        weight.name: weight.shape
        for weight in architecture.load_tensors(hp)
        if not weight.unused or weight.name in tensors
    }
    check_tensors(architecture, shapes.items(), {key: tensor.shape for key, tensor in tensors.items()})

    def values_of(weight: Weight) -> HostArray:
        stored = tensors.get(weight.name)
        return stored.values().reshape(weight.shape) if stored else np.zeros(weight.shape, np.float32)

    return Contents(architecture, hp, values_of)


def _read_shards(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """A large model is split over files that are numbered in their names. The first holds the keys."""
    header = read_gguf_header(path)
    keys, tensors = dict(header.keys), map_tensors(path, header)
    if keys.get("split.count", 1) in (0, 1):
        return keys, tensors
    if not (numbered := _SHARD.fullmatch(path.name)):
        raise ModelError("the file is one part of a split model, but is not named like model-00001-of-00003.gguf")
    stem, count = numbered.groups()
    for i in range(1, int(count) + 1):
        header = read_gguf_header(shard := path.with_name(f"{stem}-{i:05}-of-{count}.gguf"))
        keys |= header.keys
        tensors |= map_tensors(shard, header)
    return keys, tensors


def write(path: Path, contents: Contents, dtype: str, tokenizer: Tokenizer | None) -> None:
    architecture, hp, values = contents
    with gguf_writer(path, architecture.name, dtype) as writer:
        for key, value in architecture.file_keys(hp, "gguf").items():
            name = f"{architecture.name}.{key}"
            if key == _DIVISORS:
                writer.add_tensor(key, np.array(value, np.float32))
            elif isinstance(value, list | tuple):
                writer.add_key_value(name, list(value), Value.ARRAY, _VALUE_TYPES[type(value[0])])
            elif value is not None:
                writer.add_key_value(name, value, _VALUE_TYPES[type(value)])
        add_to_gguf(writer, tokenizer)
        for weight in architecture.load_tensors(hp):
            # As in llama.cpp's own files, only wide matrices are narrowed.
            is_matrix = weight.role in (Role.PROJECTION, Role.EMBEDDING) and weight.shape[-1] % 32 == 0
            kind = Quant[dtype.upper()] if is_matrix and len(weight.shape) > 1 else Quant.F32
            name = architecture.gguf_names.get(weight.name, weight.name)
            writer.add_tensor(name, gguf.quants.quantize(values(weight), kind), raw_dtype=kind)
