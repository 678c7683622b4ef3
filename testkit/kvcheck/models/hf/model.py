"""Models that transformers computes: one built from a shrunk config, and a real folder."""

import copy
import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcheck.models.hf.config import HEADS, KV_HEADS, WIDTHS, WINDOWS, Config, around, ropes, shrunk
from kvcheck.models.hf.exceptions import FIXES, STARTS, TEXT_ONLY, UNFIT
from kvcheck.models.hf.layers import COUNTS
from kvcheck.models.hf.library import HOW_TO_GET, causal_types, transformers_or
from kvcheck.models.hf.memory import memory_of
from kvcheck.models.hf.weights import fill
from kvcheck.models.settings import matched, require_counts
from kvcheck.models.sizes import N_INDEXER_HEAD, require_layers, require_tiny
from kvcheck.models.tokenizer import tiny_tokenizer
from kvcheck.models.writing import copy_model, draft_of
from kvengine import ModelError
from kvengine.ext import add_to_folder, read_hf_config, unknown

CHOICES = (
    ("index_topk", ""),
    ("index_topk_blocks", "index_block_size"),
    ("indexer_budget", ""),
    ("keep_window_size", ""),
)
"""The keys that say how many keys attention chooses, each with that of the size of what it counts."""
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
ALIASES = {
    "n_layer": COUNTS,
    "n_embd": WIDTHS,
    "n_head": HEADS,
    "n_head_kv": KV_HEADS,
    "n_vocab": ("vocab_size",),
    "window": (*WINDOWS, "attention_chunk_size"),
}


def read_config(path: Path) -> Config:
    """A config.json, or the one in a folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        return read_hf_config(path)
    except ModelError as error:
        raise ModelError(f"{path} is neither a GGUF file nor a Hugging Face config: {error}") from None


class _HfModel:
    def __init__(self, config: Any) -> None:
        self.arch: str = config.model_type
        text = _language_model(config)
        self.n_vocab: int = text["vocab_size"]
        self.memory_spec = memory_of(text)
        self.thresholds = {
            f"{key}={text[key]}": text[key] * text.get(block, 1) for key, block in CHOICES if text.get(key)
        }
        self.sees_past_window = any("compressed" in kind for kind in text.get("layer_types") or ())
        # With few heads, scores tie at zero, and then the order of the cells decides.
        self.pins = {"index_n_heads": N_INDEXER_HEAD} if text.get("index_topk") and "index_n_heads" in text else {}
        """Settings for drawn cases."""
        self.unfit = UNFIT.get(self.arch)
        """Why its cache cannot be judged, if it cannot."""
        if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
            self.unfit = "its config asks for attention that is not causal"


class HfFolder(_HfModel):
    def __init__(self, path: Path) -> None:
        source = read_config(path)
        with transformers_or(f"transformers rejects the config in {path}") as library:
            super().__init__(_causal_config(library, source))
        if not any(path.glob("*.safetensors")):
            raise ModelError(f"{path} holds no .safetensors file; pickled weights are never read")
        self.path = path

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        copy_model(self.path, Path(path), self.arch, dtype)


class ShrunkHfModel(_HfModel):
    def __init__(self, source: Mapping[str, Any], seed: int, settings: Mapping[str, Any]) -> None:
        """`source` is what a config.json holds. If that is only a `model_type`, the type's defaults are shrunk."""
        name = source["model_type"]
        with transformers_or(f"transformers rejects this {name} config") as library:
            config = _causal_config(library, {**(STARTS.get(name, {}) if len(source) == 1 else {}), **source})
            self._config = _tiny_config(config.text_config if name in TEXT_ONLY else config, settings)
            super().__init__(self._config)
        self._seed = seed

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        if dtype not in _DTYPES:
            raise ModelError(unknown("dtype of a folder", dtype, _DTYPES))
        with draft_of(Path(path), self.arch, "hf") as draft:
            model = self._built(_DTYPES[dtype])
            with transformers_or(f"transformers cannot save this {self.arch}") as library:
                model.generation_config = library.GenerationConfig()
                model.save_pretrained(draft)
                # The class may hold only the language model, and then saves only that one's config.
                if model.config.model_type != self.arch:
                    whole = copy.deepcopy(self._config)
                    whole.dtype, whole.architectures = model.config.dtype, model.config.architectures
                    whole.save_pretrained(draft)
            add_to_folder(draft, tiny_tokenizer(self.n_vocab))

    def _built(self, dtype: str) -> Any:
        with transformers_or(f"transformers cannot build and run this {self.arch}") as library:
            import torch

            def build() -> Any:
                config = copy.deepcopy(self._config)
                return library.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)

            with torch.random.fork_rng(devices=()), torch.no_grad():
                with torch.device("meta"):
                    require_tiny(self.arch, build().num_parameters())
                torch.manual_seed(0)  # for buffers
                model = build().eval()
                fill(model, self._seed)
                model(torch.ones((1, 2), dtype=torch.long), use_cache=False)  # many bad sizes show only here
            return model.to(getattr(torch, dtype))


def _causal_config(library: Any, source: Mapping[str, Any]) -> Any:
    """Of the model, or else of the language model inside it. No code that the config names is looked at."""
    name = source["model_type"]
    if not causal_types():
        raise ModelError(f"this model needs transformers and torch: {HOW_TO_GET}")
    _require_layers(source)
    values = {
        key: value for key, value in copy.deepcopy(source).items() if key not in ("auto_map", "quantization_config")
    }
    if name in library.CONFIG_MAPPING:
        config = library.CONFIG_MAPPING[name].from_dict(values)
        for each in (config, getattr(config, "text_config", None)):
            if getattr(each, "model_type", None) in causal_types():
                return each
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(source.get(key), dict) and "model_type" in source[key]:
            return _causal_config(library, source[key])
    if name in library.CONFIG_MAPPING:
        raise ModelError(f"{name} is not a causal language model in transformers, and its config nests none")
    own_code = "it comes with its own code, which is never run, and " if "auto_map" in source else ""
    near = difflib.get_close_matches(name, causal_types(), n=3)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    raise ModelError(f"{own_code}transformers has no model_type {name!r}. {hint}`kvcheck list` shows those that it has")


def _require_layers(config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _require_layers(value)
        elif key in COUNTS:
            require_layers(value, key)


def _tiny_config(config: Any, settings: Mapping[str, Any]) -> Any:
    values = json.loads(json.dumps(config.to_dict()))
    nested = isinstance(values.get("text_config"), dict)
    text, text_values = (config.text_config, values["text_config"]) if nested else (config, values)
    aliases = {alias: (key,) for alias, key in text.attribute_map.items()} | ALIASES
    inner = {key: None for rope in ropes(text_values) for key in rope} | _paths(values)
    given = matched(settings, {*text_values, *values, *inner} - {"model_type"}, aliases)
    require_counts(given, {*COUNTS, *WIDTHS, *HEADS, *KV_HEADS, "vocab_size", "head_dim"})
    _require_layers(given)
    require_counts({key: value for key, value in given.items() if value is not None}, ALIASES["window"])

    own = {key: value for key, value in given.items() if key in text_values}
    tiny_text = shrunk(text_values, FIXES.get(text.model_type, {}) | own)
    tiny = around(tiny_text, values) if nested else tiny_text
    for key, value in given.items():
        *parents, last = key.split(".")
        places = [rope for rope in ropes(tiny_text) if key in rope] + ([tiny] if key in values or parents else [])
        for place in places:
            for parent in parents:
                place = place[parent]  # noqa: PLW2901
            place[last] = value
    return type(config).from_dict(tiny)


def _paths(values: Mapping[str, Any]) -> dict[str, None]:
    """The nested keys, joined by dots."""
    nested = {
        key: value
        for key, value in values.items()
        if isinstance(value, dict) and key not in ("id2label", "label2id", "per_layer_config")
    }
    return {f"{key}.{inner}": None for key, value in nested.items() for inner in (*value, *_paths(value))}


def _language_model(config: Any) -> Config:
    """With the keys that the class works out, or knows by another name."""
    text = getattr(config, "decoder_config", None) or config.get_text_config(decoder=True)
    values: Config = text.to_dict()
    derived = ("layer_types", "num_hidden_layers", "hidden_size")
    return {key: getattr(text, key, None) for key in derived if key not in values} | values
