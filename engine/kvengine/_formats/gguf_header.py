"""The header of a GGUF file. The rest of the file may be missing.

The `gguf` package's reader trusts the counts in a file, so one damaged byte can keep it busy for hours; it also takes
seconds over a real vocabulary. This one checks each count against the bytes that are left, and skips the tokenizer.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvengine._backends.base import HostArray, Shape
from kvengine._errors import ModelError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_ENTRIES = 1 << 17  # keys, tensors, or the items of a list that is kept
_MOST_STRINGS = 1 << 22


class TensorEntry(NamedTuple):
    shape: Shape
    """In NumPy's order."""
    type_id: int
    offset: int


@dataclass(frozen=True)
class GgufHeader:
    keys: Mapping[str, Any]
    """Without the tokenizer's."""
    tensors: Mapping[str, TensorEntry]
    size: int
    """In bytes, before any padding."""


def read_gguf_header(path: Path) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError("not a GGUF file")
    cursor = _Cursor(np.memmap(path, np.uint8, "r"), 4)
    if (version := cursor.number("I")) not in (2, 3):
        raise ModelError(f"the GGUF version is {version}; only little-endian files of version 2 or 3 can be read")
    n_tensors, n_keys = cursor.count(), cursor.count()
    keys = {}
    for _ in range(n_keys):
        key = cursor.text()
        value = cursor.value(cursor.number("I"), keep=not key.startswith("tokenizer."))
        if value is not None:
            keys[key] = value
    tensors = {
        cursor.text(): TensorEntry(cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(n_tensors)
    }
    return GgufHeader(keys, tensors, cursor.at)


def damaged(how: str) -> ModelError:
    return ModelError(f"the GGUF file is truncated or damaged: {how}")


class _Cursor:
    def __init__(self, data: HostArray, at: int) -> None:
        self.at = at
        self._bytes = data.data

    def take(self, size: int) -> memoryview:
        if self.at + size > len(self._bytes):
            raise damaged("its header ends after the file does")
        self.at += size
        return self._bytes[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, most: int = _MOST_ENTRIES, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > most:
            raise damaged(f"it has a count of {count}, where at most {most} is possible")
        return count

    def text(self) -> str:
        return str(self.take(self.count(1 << 26)), "utf-8", "replace")

    def shape(self) -> Shape:
        return tuple(self.number("Q") for _ in range(self.count(4, "I")))[::-1]

    def value(self, kind: int, *, keep: bool) -> Any:
        if kind != _ARRAY:
            value = self._item(kind)
            return value if keep else None
        kind, length = self.number("I"), self.count(_MOST_ENTRIES if keep else _MOST_STRINGS)
        if keep:
            return [self._item(kind) for _ in range(length)]
        if kind in _SCALARS:
            self.take(length * struct.calcsize(_SCALARS[kind]))
        else:
            for _ in range(length):
                self._item(kind)
        return None

    def _item(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind not in _SCALARS:
            raise damaged(f"it has a value of the unknown type {kind}")
        value = self.number(_SCALARS[kind])
        # The number that was meant: 1e-05, where float32 holds 9.99999974e-06.
        return float(str(np.float32(value))) if _SCALARS[kind] == "f" else value
