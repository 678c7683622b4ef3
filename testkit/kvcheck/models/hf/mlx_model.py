"""The models that mlx-lm has and transformers lacks. Each is built from its class's own arguments, shrunk."""

import copy
import dataclasses
import functools
import importlib
import importlib.util
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kvcheck.models.hf.config import HEADS, KV_HEADS, WIDTHS, Config, first_of, shrunk
from kvcheck.models.hf.layers import COUNTS
from kvcheck.models.hf.library import causal_types
from kvcheck.models.hf.mlx_arguments import NEVER_TINY, OWN, USUAL
from kvcheck.models.hf.model import ALIASES
from kvcheck.models.settings import matched, require_counts
from kvcheck.models.sizes import SOME_ROPE, require_tiny
from kvcheck.models.tokenizer import tiny_tokenizer
from kvcheck.models.weights import random_values
from kvcheck.models.writing import draft_of
from kvengine import ModelError
from kvengine.ext import AttentionSpec, HostArray, MemorySpec, Role, StateSpec, Weight, Window, add_to_folder

HOW_TO_GET = "pip install '.[mlx]'"


@functools.cache
def own_types() -> tuple[str, ...]:
    """Read from the source, which saves seconds. A type that only wraps another's model is left out."""
    package = importlib.util.find_spec("mlx_lm")
    if package is None or package.origin is None:
        return ()
    sources = {path.stem: path.read_text("utf-8") for path in Path(package.origin).with_name("models").glob("*.py")}
    taken = {name.removesuffix("_text") for name in causal_types()}
    names = [name for name, source in sources.items() if "\nclass Model(nn" in source and not _only_wraps(source)]
    return tuple(sorted(name for name in names if name.removesuffix("_text") not in taken))


def _only_wraps(source: str) -> bool:
    return "text_config" in source and "Attention(nn.Module)" not in source


class MlxModel:
    unfit = None

    def __init__(self, name: str, seed: int, settings: Mapping[str, Any]) -> None:
        if name in NEVER_TINY:
            raise ModelError(f"mlx-lm's {name} cannot be made tiny: {NEVER_TINY[name]}")
        self.arch = name
        try:
            module = importlib.import_module(f"mlx_lm.models.{name}")
            nested = getattr(module, "TextArgs", None) or getattr(module, "TextConfig", None)
            text = _tiny_config(name, nested or module.ModelArgs, settings)
            self._config = {"model_type": name, "text_config": text} if nested else text
            model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(self._config)))
            self.n_vocab: int = first_of(text, ("vocab_size", "num_vocab"))
            self.memory_spec = _memory_of(model, text)
            self._weights = _weights_of(name, model, seed)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"mlx-lm cannot build this {name}: {type(error).__name__}: {error}") from error

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        if dtype != "f32":
            raise ModelError(f"this {self.arch} can be written only as f32")
        with draft_of(Path(path), self.arch, "hf") as draft:
            draft.mkdir()
            (draft / "config.json").write_text(json.dumps(self._config, indent=2) + "\n", encoding="utf-8")
            safetensors.numpy.save_file(self._weights, draft / "model.safetensors")
            add_to_folder(draft, tiny_tokenizer(self.n_vocab))


def _tiny_config(name: str, arguments: Any, settings: Mapping[str, Any]) -> Config:
    config: Config = {}
    for field in dataclasses.fields(arguments):
        if field.default is not dataclasses.MISSING:
            config[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            config[field.name] = field.default_factory()
        elif field.name in USUAL:
            config[field.name] = USUAL[field.name]
    own = OWN.get(name, {})
    config |= {"model_type": name, **own}
    if missing := [field.name for field in dataclasses.fields(arguments) if field.name not in config]:
        raise ModelError(f"mlx-lm's {name} needs a value for {', '.join(missing)}, and kvcheck has none")
    given = matched(settings, config.keys() - {"model_type"}, ALIASES)
    require_counts(given, {*COUNTS, *WIDTHS, *HEADS, "vocab_size", "head_dim"})
    plain = {key: value for key, value in config.items() if key not in own}
    counts = {key: own[key] for key in COUNTS if key in own}
    return shrunk(json.loads(json.dumps(plain)), counts | given) | own | given


def _memory_of(model: Any, config: Config) -> MemorySpec:
    """By the classes of its caches. One of a model's own is taken to hold both keys and a state."""
    from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache, make_prompt_cache

    n_head = first_of(config, HEADS) or 1
    width = config.get("head_dim") or first_of(config, (*WIDTHS, "hidden_dim", "model_dim")) // n_head
    n_head_kv = n if isinstance(n := first_of(config, KV_HEADS), int) else n_head
    attention, states = [], []
    for layer, cache in enumerate(make_prompt_cache(model)):
        parts = getattr(cache, "caches", [cache])
        if keys := [part for part in parts if not isinstance(part, ArraysCache)]:
            window = Window(keys[0].max_size) if isinstance(keys[0], RotatingKVCache) else None
            attention.append(AttentionSpec(layer, n_head_kv, width, width, width**-0.5, SOME_ROPE, window))
        if not all(isinstance(part, KVCache | RotatingKVCache) for part in parts):
            states.append(StateSpec(layer, "state", ()))
    return MemorySpec(tuple(attention), tuple(states))


def _weights_of(arch: str, model: Any, seed: int) -> dict[str, HostArray]:
    from mlx.utils import tree_flatten

    parameters = dict(tree_flatten(model.parameters()))
    require_tiny(arch, sum(each.size for each in parameters.values()))
    tables = {f"{name}.weight" for name, module in model.named_modules() if type(module).__name__ == "Embedding"}
    return {name: _values(name, each, name in tables, seed) for name, each in parameters.items()}


def _values(name: str, initial: Any, is_table: bool, seed: int) -> HostArray:
    def drawn(role: Role, shape: tuple[int, ...] = tuple(initial.shape)) -> HostArray:
        return np.array(random_values(Weight(name, shape, role), seed)).reshape(initial.shape)

    if "float" not in str(initial.dtype):
        return np.array(initial)
    if is_table:
        return drawn(Role.EMBEDDING)
    if name.endswith("A_log"):  # the logarithm of a rate
        return np.log(-drawn(Role.DECAY))
    if initial.ndim > 1 and "norm" not in name:
        fan_in = math.prod(initial.shape[1:]) if "conv" in name else initial.shape[-1]
        return drawn(Role.PROJECTION, (initial.size // fan_in, fan_in))
    return drawn(Role.BIAS if "bias" in name else Role.NORM)
