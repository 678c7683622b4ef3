"""The names of the long tail, and which library has each."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvcheck.models.gguf import library as gguf_library
from kvcheck.models.gguf.header import is_gguf
from kvcheck.models.gguf.model import TinyGgufModel
from kvcheck.models.hf import library as hf_library, mlx_model
from kvcheck.models.hf.model import ShrunkHfModel, read_config
from kvcheck.native.build import Build, default_build
from kvengine import ModelError
from kvengine.ext import folded_name as folded

LIBRARIES = {"hf": "transformers", "gguf": "llama.cpp", "mlx": "mlx-lm"}
"""By the format that each reads. The first that has a name is its default."""
_ALSO_READS = {"mlx": ("hf",)}
"""An "mlx" model is a Hugging Face folder of a type that transformers lacks."""
HOW_TO_GET = {"hf": hf_library.HOW_TO_GET, "gguf": gguf_library.HOW_TO_GET, "mlx": mlx_model.HOW_TO_GET}
KINDS_FILE = Path(__file__).with_name("memory_kinds.json")
"""Written by tools/run count-long-tail, so that a listing need not build every model. Null: it does not build."""

TailModel = ShrunkHfModel | TinyGgufModel | mlx_model.MlxModel


def installed(model_format: str, build: Build | None = None) -> tuple[str, ...]:
    if model_format == "hf":
        return hf_library.causal_types()
    if model_format == "mlx":
        return mlx_model.own_types()
    return gguf_library.causal_architectures(build, recorded("gguf")) if (build := build or default_build()) else ()


def readable(model_format: str) -> list[str]:
    """The formats that this one's library reads, the preferred one first."""
    return [*_ALSO_READS.get(model_format, ()), model_format]


def spelling(name: str, among: Iterable[str]) -> str | None:
    return next((each for each in among if folded(each) == folded(name)), None)


def named(
    name: str, model_format: str, seed: int, settings: Mapping[str, Any], build: Build | None = None
) -> TailModel:
    """`name` is in that format's own spelling."""
    if model_format == "hf":
        return ShrunkHfModel({"model_type": name}, seed, settings)
    if model_format == "mlx":
        return mlx_model.MlxModel(name, seed, settings)
    return TinyGgufModel.named(name, seed, settings, build)


def like(path: Path, seed: int, settings: Mapping[str, Any], build: Build | None = None) -> TailModel:
    if is_gguf(path):
        return TinyGgufModel.like(path, seed, settings, build)
    return ShrunkHfModel(read_config(path), seed, settings)


@functools.cache
def recorded(model_format: str) -> Mapping[str, str | None]:
    kinds: Mapping[str, str | None] = json.loads(KINDS_FILE.read_text(encoding="utf-8"))[model_format]
    return kinds


def memory_kind(name: str, model_format: str, build: Build | None = None) -> str | None:
    """None if it does not build. Only a name that is newer than the record is built to find out."""
    if name in recorded(model_format):
        return recorded(model_format)[name]
    with contextlib.suppress(ModelError):
        return named(name, model_format, 0, {}, build).memory_spec.kind
    return None
