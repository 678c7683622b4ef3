"""A language model as a GGUF header describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvcheck.models.sizes import require_layers
from kvengine import ModelError, ext
from kvengine.ext import Shape

_ROUNDING = {0: "f32", 1: "f16"}


@dataclass(frozen=True)
class Header:
    arch: str
    metadata: Mapping[str, Any]
    """The architecture's own keys, without its name in front."""
    tensors: Mapping[str, Shape]
    """Shapes are in NumPy's order."""
    rounding: str = field(default="f32", compare=False)
    """The format that llama.cpp rounds activations to, to multiply them by these weights."""

    @property
    def n_vocab(self) -> int:
        return self.tensors["token_embd.weight"][0]

    def of_layer(self, key: str, layer: int) -> Any:
        value = self.metadata.get(key)
        return value[layer] if isinstance(value, list) else value

    def names_in(self, layer: int) -> frozenset[str]:
        prefix = f"blk.{layer}."
        return frozenset(name.removeprefix(prefix) for name in self.tensors if name.startswith(prefix))


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def read_gguf_header(path: Path) -> Header:
    try:
        stored = ext.read_gguf_header(path)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    values, tensors = stored.keys, {name: entry.shape for name, entry in stored.tensors.items()}
    arch = values.get("general.architecture")
    if values.get("split.count", 1) not in (0, 1):
        raise ModelError(f"{path} is one part of a split model: join the parts with `llama-gguf-split --merge`")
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
    roundings = {_ROUNDING.get(entry.type_id, "q8_0") for entry in stored.tensors.values()}
    return Header(arch, metadata, tensors, max(roundings, key=["f32", "f16", "q8_0"].index))
