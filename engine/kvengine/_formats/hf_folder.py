"""Hugging Face folders: config.json and safetensors files. Nothing in a folder is run or unpickled."""

import json
import math
import re
from pathlib import Path

import numpy as np

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._formats.agreement import check_tensors, read_hparams
from kvengine._formats.contents import Contents
from kvengine._formats.hf_config import flattened, nested, read_hf_config
from kvengine._formats.hf_layout import bundled
from kvengine._formats.tensor_files import TensorFiles, write_tensors
from kvengine._formats.tokenizer_files import add_to_folder, special_ids
from kvengine._spec.hparams import Source
from kvengine._spec.registry import find_architecture
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Weight

_DTYPE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone|gpt_neox)\.)+")
_OTHER_SPELLINGS = {"embed_out.weight": "lm_head.weight", "embedding.weight": "embeddings.weight"}
_NOT_WEIGHTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|^mtp\.")
"""Causal masks, rotation tables and speculative heads, which checkpoints carry along."""


def read(path: Path) -> Contents:
    if not (path / "config.json").is_file():
        raise ModelError("the folder has no config.json")
    config = read_hf_config(path / "config.json")
    if "quantization_config" in config or "quantization" in config:
        raise ModelError("a quantised folder cannot be read; use its GGUF, or the original weights")
    multimodal = isinstance(config.get("text_config"), dict)
    if multimodal:
        config = {"model_type": config["model_type"], **config["text_config"]}
    architecture = find_architecture(str(config["model_type"]))
    files = TensorFiles(path)
    stored = {
        _bare(name): name
        for name in files.shapes
        if not _NOT_WEIGHTS.search(name) and (not multimodal or "language_model." in name or "lm_head." in name)
    }
    shapes = {bare: files.shapes[name] for bare, name in stored.items()}
    keys = {**architecture.hf_defaults, **dict(flattened(config))}
    hp = read_hparams(architecture, Source(keys, "hf", files.shapes | shapes))
    if hp.tied:
        shapes.pop("lm_head.weight", None)  # some checkpoints repeat the embedding
    bundles = [b for b in bundled(architecture, hp) if not b.unused or _bare(b.names[0]) in shapes]
    if sum(bundle.size for bundle in bundles) > 2 * sum(map(math.prod, shapes.values())):
        raise ModelError("config.json describes a larger model than the tensors hold; is a shard missing?")
    check_tensors(architecture, ((_bare(name), b.shape) for b in bundles for name in b.names), shapes)
    bundle_of = {weight.name: bundle for bundle in bundles for weight in bundle.weights}

    def values_of(weight: Weight) -> HostArray:
        if not (bundle := bundle_of.get(weight.name)):
            return np.zeros(weight.shape, np.float32)
        with np.errstate(all="ignore"):  # a damaged value is no reason for a warning
            return bundle.unpack(weight, [files.values(stored[_bare(name)]) for name in bundle.names])

    return Contents(architecture, hp, values_of)


def _bare(name: str) -> str:
    """Without the modules around the layers, which differ between checkpoints of one architecture."""
    name = _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return _OTHER_SPELLINGS.get(name, name)


def write(path: Path, contents: Contents, dtype: str, tokenizer: Tokenizer | None) -> None:
    architecture, hp, values = contents
    if dtype not in _DTYPE_NAMES:
        raise ModelError(
            f"a Hugging Face folder cannot hold {dtype}; choose {', '.join(_DTYPE_NAMES)}, or write a .gguf"
        )
    tensors = {name: array for bundle in bundled(architecture, hp) for name, array in bundle.pack(values)}
    config = {
        "architectures": [architecture.hf_class],
        "model_type": architecture.hf_type,
        "dtype": _DTYPE_NAMES[dtype],
    }
    config |= nested({**special_ids(tokenizer), **architecture.file_keys(hp, "hf")}.items())
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_tensors(path / "model.safetensors", tensors, dtype)
    add_to_folder(path, tokenizer)
