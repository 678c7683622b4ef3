"""Rewriting a Hugging Face folder into the form that mlx-lm reads.

mlx-lm reads what published checkpoints have. transformers has since renamed some keys, and has defaults for others. A
mistake here changes the model's arithmetic, so it sets cases aside and makes no finding.
"""

import importlib.util
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kvcheck.errors import summary
from kvcheck.models.hf.mlx_model import own_types
from kvcheck.models.protocol import AnyModel
from kvcheck.models.writing import draft_of
from kvengine import ModelError
from kvengine.ext import HostArray

Config = dict[str, Any]
Tensors = dict[str, HostArray]


def save_for_mlx_lm(model: AnyModel, path: Path, dtype: str = "f32") -> None:
    """Write a folder that `mlx_lm.load` opens, whole or not at all. Other engines may not open it."""
    if importlib.util.find_spec("mlx_lm") is None:
        raise ModelError("mlx_lm is not installed. In a clone of kvcheck: pip install '.[mlx]'")
    from mlx_lm.utils import load_model

    with draft_of(path, model.arch, "hf") as draft:
        model.save(draft, dtype=dtype)
        adapt_folder(draft)
        try:
            load_model(draft)
        except Exception as error:
            raise ModelError(f"mlx-lm cannot load this {model.arch}: {summary(error)}") from None


def adapt_folder(folder: Path) -> None:
    path, weights = folder / "config.json", folder / "model.safetensors"
    given = json.loads(path.read_text(encoding="utf-8"))
    if given["model_type"] in own_types():
        return
    config = _defaults(folder) | given
    config = _rope(config) | config
    if special := _SPECIAL.get(config["model_type"]):
        config, tensors = special(config, safetensors.numpy.load_file(weights))
        _replace(weights, safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}))
    _replace(path, (json.dumps(config, indent=2) + "\n").encode())


def _replace(path: Path, content: bytes) -> None:
    path.unlink()  # it may be a link to a real model's file, which must stay as it is
    path.write_bytes(content)


def _scaled(tensor: HostArray, factor: float) -> HostArray:
    return (tensor * factor).astype(tensor.dtype)


def _defaults(folder: Path) -> Config:
    """Every key that transformers has for this type, under each of its names. mlx-lm depends on transformers."""
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError:  # a type that only mlx-lm has
        return {}
    full = config.to_dict()
    aliases = {alias: full[name] for alias, name in config.attribute_map.items() if name in full}
    return {key: value for key, value in (aliases | full).items() if value is not None and not key.startswith("_")}


def _rope(config: Config) -> Config:
    """The flat keys that `rope_parameters` replaced."""
    parameters = config.get("rope_parameters") or {}
    local = parameters.get("sliding_attention") or {}
    usual = parameters.get("full_attention") or local or parameters
    flat = {key: usual[key] for key in ("rope_theta", "partial_rotary_factor") if key in usual}
    if "rope_theta" in local:
        flat["rope_local_base_freq"] = local["rope_theta"]
    if usual.get("rope_type", "default") != "default":
        scaling = {key: value for key, value in usual.items() if key not in flat}
        flat["rope_scaling"] = {**scaling, "type": usual["rope_type"]}
    return flat


def _mamba2(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    return {"intermediate_size": config["expand"] * config["hidden_size"], **config}, tensors


def _granite(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    return {"time_step_limit": (0.0, math.inf), **config}, tensors


def _falcon_h1(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """mlx-lm leaves the keys' multiplier out, and the input's out of the values. Folded in, neither is needed."""
    scale = config["attention_in_multiplier"]
    factors = {"q_proj.weight": scale, "k_proj.weight": scale * config["key_multiplier"], "v_proj.weight": scale}
    folded = {name: _scaled(each, factors.get(name.rpartition("self_attn.")[2], 1)) for name, each in tensors.items()}
    return {**config, "attention_in_multiplier": 1.0, "key_multiplier": 1.0}, folded


def _gpt_oss(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """The published experts are quantised, under other names, and lie the other way round."""
    return config, dict(
        (f"{name}.weight", each.swapaxes(1, 2)) if name.endswith("_proj") else (name, each)
        for name, each in tensors.items()
    )


def _llama4(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """mlx-lm has this model, and the next, only as the text part of a multimodal one."""
    if config["use_qk_norm"]:  # its norm of queries and keys has a fixed epsilon, which a scale makes up for
        scale = math.sqrt(1e-6 / config["rms_norm_eps"])
        normed = [i for i in range(config["num_hidden_layers"]) if (i + 1) % 4]
        names = [f"model.layers.{i}.self_attn.{part}_proj.weight" for i in normed for part in "qk"]
        tensors = tensors | {name: _scaled(tensors[name], scale) for name in names}
    nested = {"model_type": "llama4", "text_config": {"rope_scaling": None, **config}}
    return nested, {f"language_model.{name}": each for name, each in tensors.items()}


def _gemma3n(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    renamed = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    return {"model_type": "gemma3n", "text_config": config}, renamed


def _qwen_text(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    return {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}, tensors


_SPECIAL: dict[str, Callable[[Config, Tensors], tuple[Config, Tensors]]] = {
    "falcon_h1": _falcon_h1,
    "gemma3n_text": _gemma3n,
    "gpt_oss": _gpt_oss,
    "granitemoehybrid": _granite,
    "llama4_text": _llama4,
    "mamba2": _mamba2,
    "qwen3_5_text": _qwen_text,
    "qwen3_vl_text": _qwen_text,
}
