"""The tensors of a GGUF file, checked against its length and mapped without being read."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf.constants import GGMLQuantizationType as Quant

from kvengine._backends.base import HostArray, Shape
from kvengine._errors import ModelError
from kvengine._formats.gguf_header import GgufHeader, damaged


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: Shape
    kind: Quant
    data: HostArray
    """The bytes, mapped from the file."""

    def values(self) -> HostArray:
        rows = self.data.reshape(math.prod(self.shape[:-1]), -1)
        try:
            with np.errstate(all="ignore"):  # a damaged scale is no reason for a warning
                array: HostArray = gguf.quants.dequantize(rows, self.kind)
        except NotImplementedError:
            raise ModelError(f"{self.name} is of type {self.kind.name}, which cannot be read") from None
        return array.reshape(self.shape)


def map_tensors(path: Path, header: GgufHeader) -> dict[str, StoredTensor]:
    alignment = header.keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise damaged(f"the alignment is {alignment!r}")
    body = np.memmap(path, np.uint8, "r")[-(-header.size // alignment) * alignment :]
    tensors = {name: _stored(body, name, *entry) for name, entry in header.tensors.items()}
    if sum(tensor.data.size for tensor in tensors.values()) > body.size:
        raise damaged("its tensors overlap")
    return tensors


def _stored(body: HostArray, name: str, shape: Shape, type_id: int, start: int) -> StoredTensor:
    if type_id not in gguf.GGML_QUANT_SIZES:
        raise damaged(f"{name!r} has the unknown type {type_id}")
    block, block_bytes = gguf.GGML_QUANT_SIZES[Quant(type_id)]
    end = start + math.prod(shape) // block * block_bytes
    if not shape or 0 in shape or shape[-1] % block:
        raise damaged(f"{name!r} has the shape {shape}")
    if end > body.size:
        raise damaged(f"{name!r} ends after the file does")
    return StoredTensor(name, shape, Quant(type_id), np.asarray(body[start:end]))
