"""What mlx-lm's server reads: a model, a tokenizer, a draft model and adapters."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from kvcheck import AnyModel, Unsupported, tiny_adapter
from kvcheck.ext import ADAPTERS, Options, draft_model
from kvcheck.ext.scripted import Dialect
from kvengine import Model
from kvengine.ext import HostArray


def save(model: AnyModel, options: Options, dialect: Dialect, folder: Path) -> None:
    """Whatever the options need and the folder lacks."""
    from kvcheck.targets.mlx_lm.provider import TEMPLATE, letters_for, tokenizer_in

    if not (folder / "model").exists():
        dialect.save(model, folder / "model")
    if not (tokenizer := tokenizer_in(folder, options)).exists():
        tokenizer.mkdir()
        letters_for(options).write_tokenizer(tokenizer, model.n_vocab, TEMPLATE)
    if not options["n_draft"] and not options["lora"]:
        return
    if not isinstance(model, Model):
        raise Unsupported("only an exact architecture has a draft model and adapters")
    if options["n_draft"] and not (folder / "draft").exists():
        dialect.save(draft_model(model), folder / "draft")
    for name in ADAPTERS if options["lora"] else ():
        if not (folder / name).exists():
            _save_adapter(model, name, folder)


def _save_adapter(model: Model, name: str, folder: Path) -> None:
    """As `mlx_lm.lora` writes one. A request cannot give a scale, so that is in the config."""
    seed, scale = ADAPTERS[name]
    tensors: dict[str, HostArray] = {}
    keys = []
    for weight, (a, b) in tiny_adapter(model, seed).factors.items():
        keys.append(key := _module_of(str(weight.hf), folder / "model"))
        tensors |= {f"{key}.lora_a": np.ascontiguousarray(a.T), f"{key}.lora_b": np.ascontiguousarray(b.T)}
    config = {"num_layers": 0, "lora_parameters": {"rank": len(a), "scale": scale, "dropout": 0.0, "keys": keys}}
    (folder / name).mkdir()
    (folder / name / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    safetensors.numpy.save_file(tensors, folder / name / "adapters.safetensors")


def _module_of(weight: str, model: Path) -> str:
    """mlx-lm has its own name for some models' lists of layers. It would pass over a name that it lacks."""
    from kvcheck.targets.mlx_lm.provider import model_at

    ending = re.sub(r"^\D*", ".", weight.removesuffix(".weight"))  # from the layer's number on
    names: list[str] = [name for name, _ in model_at(str(model), None).named_modules() if name.endswith(ending)]
    if len(names) != 1:
        raise Unsupported(f"mlx-lm has no module for the adapted weight {weight}")
    return names[0]
