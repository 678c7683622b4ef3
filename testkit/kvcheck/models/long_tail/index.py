"""The names of the long tail, and which library has each."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvcheck.models.long_tail import gguf_library, hf_library
from kvcheck.models.long_tail.gguf_header import is_gguf
from kvcheck.models.long_tail.gguf_model import TinyGgufModel
from kvcheck.models.long_tail.hf_model import ShrunkHfModel, read_config
from kvengine import ModelError
from kvengine.ext import folded_name as folded

LIBRARIES = {"hf": "transformers", "gguf": "llama.cpp"}
"""By the format that each reads. The first that has a name is its default."""
HOW_TO_GET = {"hf": hf_library.HOW_TO_GET, "gguf": gguf_library.HOW_TO_GET}
KINDS_FILE = Path(__file__).with_name("memory_kinds.json")
"""Written by ci/count-long-tail, so that a listing need not build hundreds of models. Null: it does not build."""

TailModel = ShrunkHfModel | TinyGgufModel


def installed(model_format: str) -> tuple[str, ...]:
    return hf_library.causal_types() if model_format == "hf" else gguf_library.causal_architectures()


def spelling(name: str, among: Iterable[str]) -> str | None:
    return next((each for each in among if folded(each) == folded(name)), None)


def build(name: str, model_format: str, seed: int, settings: Mapping[str, Any]) -> TailModel:
    """`name` is in that format's own spelling."""
    if model_format == "hf":
        return ShrunkHfModel({"model_type": name}, seed, settings)
    return TinyGgufModel.named(name, seed, settings)


def build_like(path: Path, seed: int, settings: Mapping[str, Any]) -> TailModel:
    return (
        TinyGgufModel.like(path, seed, settings) if is_gguf(path) else ShrunkHfModel(read_config(path), seed, settings)
    )


@functools.cache
def recorded(model_format: str) -> Mapping[str, str | None]:
    kinds: Mapping[str, str | None] = json.loads(KINDS_FILE.read_text(encoding="utf-8"))[model_format]
    return kinds


def memory_kind(name: str, model_format: str) -> str | None:
    """None if it does not build. Only a name that is newer than the record is built to find out."""
    if name in recorded(model_format):
        return recorded(model_format)[name]
    with contextlib.suppress(ModelError):
        return build(name, model_format, 0, {}).memory_spec.kind
    return None
