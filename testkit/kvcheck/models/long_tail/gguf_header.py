"""Reading the header of a GGUF file. The `gguf` package's reader needs the tensors too, which may be cut off."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from kvengine import ModelError
from kvengine.ext import Shape

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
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
        with path.open("rb") as file:
            values, tensors, types = _Reader(file, path.stat().st_size).header()
    except (struct.error, ValueError, KeyError, RecursionError) as error:
        raise ModelError(f"the header of {path} is truncated or damaged ({error})") from None
    arch = values.get("general.architecture")
    if values.get("split.count", 1) > 1:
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
    roundings = {_ROUNDING.get(kind, "q8_0") for kind in types}
    return Header(arch, metadata, tensors, max(roundings, key=["f32", "f16", "q8_0"].index))


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def header(self) -> tuple[dict[str, Any], dict[str, Shape], set[int]]:
        _, version, n_tensors, n_keys = self._unpack("4sIQQ")
        if version not in (2, 3):
            raise ValueError(f"version {version} is not a little-endian 2 or 3")
        values = {self._value(_STRING): self._value(*self._unpack("I")) for _ in range(n_keys)}
        tensors, types = {}, set()
        for _ in range(n_tensors):
            name = self._value(_STRING)
            *shape, kind, _ = self._unpack(f"{self._unpack('I')[0]}QIQ")
            tensors[name] = tuple(reversed(shape))
            types.add(kind)
        return values, tensors, types

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._unpack(f"{self._unpack('Q')[0]}s")[0].decode(errors="replace")
        if kind == _ARRAY:
            kind, length = self._unpack("IQ")
            return [self._value(kind) for _ in range(length)]
        return self._unpack(_NUMBERS[kind])[0]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        if (size := struct.calcsize(f"<{layout}")) > self._size:
            raise ValueError("a length exceeds the file's")
        return struct.unpack(f"<{layout}", self._file.read(size))
