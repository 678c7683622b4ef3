"""A language model as a GGUF header describes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvcheck.models.sizes import require_layers
from kvengine import ModelError, ext
from kvengine.ext import Shape

_ROUNDING = {0: "f32", 1: "f16", 26: "f32"}  # by ggml's type; the last is a table of integers


@dataclass(frozen=True)
class Header:
    arch: str
    metadata: Mapping[str, Any]
    """The architecture's own keys, without its name in front."""
    tensors: Mapping[str, Shape]
    """Shapes are in NumPy's order."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Of the keys whose type is not the usual one for their value, as llama.cpp spells them: `u64`, `f32`."""
    rounding: str = field(default="f32", compare=False)
    """The format that llama.cpp rounds activations to, to multiply them by these weights."""

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Header":
        """From what `asdict` and JSON make of one."""
        return cls(**{**data, "tensors": {k: tuple(v) for k, v in data["tensors"].items()}})

    @property
    def n_vocab(self) -> int:
        return self.tensors["token_embd.weight"][0]

    def of_layer(self, key: str, layer: int) -> Any:
        value = self.metadata.get(key)
        return value[layer % len(value)] if isinstance(value, list) else value  # some models run their layers again

    def names_in(self, layer: int) -> frozenset[str]:
        prefix = f"blk.{layer}."
        return frozenset(name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix))


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def parts_of(path: Path) -> list[Path]:
    """A large model is split over files that are numbered in their names."""
    if not (numbered := re.fullmatch(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf", path.name)):
        return [path]
    return [path.with_name(f"{numbered[1]}-{i + 1:05}-of-{numbered[2]}.gguf") for i in range(int(numbered[2]))]


def read_gguf_header(path: Path) -> Header:
    values: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for part in parts_of(path):
        try:
            stored = ext.read_gguf_header(part)
        except (ModelError, OSError) as error:
            raise ModelError(f"{part}: {getattr(error, 'strerror', error)}") from None
        values |= {key: value for key, value in stored.keys.items() if value != []}
        entries |= stored.tensors
    tensors = {name: entry.shape for name, entry in entries.items()}
    arch = values.get("general.architecture")
    if values.get("split.count", 1) not in (0, len(parts_of(path))):
        raise ModelError(f"{path} is one part of a split model, but is not named like model-00001-of-00003.gguf")
    metadata = {
        key.removeprefix(f"{arch}."): value for key, value in values.items() if key.startswith((f"{arch}.", "xielu."))
    }
    sizes = [metadata.get(key) for key in ("block_count", "embedding_length")]
    if not (
        isinstance(arch, str)
        and all(type(n) is int and 0 < n < 2**20 for n in sizes)
        and tensors.get("token_embd.weight")
    ):
        raise ModelError(f"{path} is not a language model: it lacks an architecture, its sizes or token embeddings")
    require_layers(metadata["block_count"], f"the block_count of {path}")
    roundings = {_ROUNDING.get(entry.type_id, "q8_0") for entry in entries.values()}
    return Header(arch, metadata, tensors, rounding=max(roundings, key=["f32", "f16", "q8_0"].index))
