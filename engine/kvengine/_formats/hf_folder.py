"""Hugging Face folders: config.json and safetensors files. Nothing in a folder is run or unpickled."""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._formats import Contents
from kvengine._formats.agreement import check_tensors, read_hparams
from kvengine._formats.tensor_files import read_tensors, write_tensors
from kvengine._formats.tokenizer_files import add_to_folder, special_ids
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams, Source
from kvengine._spec.registry import find_architecture
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Weight

_DTYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def read(path: Path) -> Contents:
    config = dict(_flattened(_read_config(path / "config.json")))
    architecture = find_architecture(str(config.get("model_type")))
    tensors = read_tensors(path)
    hp = read_hparams(architecture, Source(config, "hf", {name: array.shape for name, array in tensors.items()}))
    groups = _by_hf_name(architecture, hp)
    if hp.tied:
        tensors.pop("lm_head.weight", None)  # some checkpoints repeat the embedding
    check_tensors(architecture, groups, tensors)

    def values_of(weight: Weight) -> HostArray:
        group, whole = groups[weight.hf or ""], tensors[weight.hf or ""]
        if whole.size != sum(math.prod(member.shape) for member in group):
            raise ModelError(f"{weight.hf} has the shape {whole.shape}, which does not fit config.json")
        ends = np.cumsum([member.shape[weight.hf_axis] for member in group])
        piece = np.split(whole, ends[:-1], axis=weight.hf_axis)[group.index(weight)]
        return weight.transform.from_hf(piece.astype(np.float32)).reshape(weight.shape)

    return architecture, hp, values_of


def write(
    path: Path,
    architecture: Architecture[Any],
    hp: HParams,
    weights: Mapping[str, HostArray],
    dtype: str,
    tokenizer: Tokenizer | None,
) -> None:
    if dtype not in _DTYPE_NAMES:
        raise ModelError(
            f"a Hugging Face folder cannot hold {dtype}; choose {', '.join(_DTYPE_NAMES)}, or write a .gguf"
        )
    tensors = {
        name: np.concatenate([w.transform.to_hf(weights[w.name]) for w in group], axis=group[0].hf_axis)
        for name, group in _by_hf_name(architecture, hp).items()
    }
    config = {
        "architectures": [architecture.hf_class],
        "model_type": architecture.hf_type,
        "dtype": _DTYPE_NAMES[dtype],
    }
    config |= _nested({**special_ids(tokenizer), **hp.write("hf"), **architecture.implied_keys(hp, "hf")}.items())
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_tensors(path / "model.safetensors", tensors, dtype)
    add_to_folder(path, tokenizer)


def _by_hf_name(architecture: Architecture[Any], hp: HParams) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in architecture.load_tensors(hp):
        if architecture.hf_type is None or weight.hf is None:
            raise ModelError(f"{architecture.name} has no Hugging Face format; use a .gguf file")
        groups.setdefault(weight.hf, []).append(weight)
    return groups


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ModelError("the folder has no config.json")
    try:
        config = json.loads(path.read_bytes())  # bytes, so that a BOM or UTF-16 is detected
    except (ValueError, RecursionError) as error:
        raise ModelError(f"config.json is not valid JSON: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise ModelError("config.json has no model_type")
    return config


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _nested(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in items:
        *parents, last = key.split(".")
        functools.reduce(lambda level, parent: level.setdefault(parent, {}), parents, config)[last] = value
    return config
