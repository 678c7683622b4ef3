"""Safetensors files, including bfloat16, which NumPy lacks."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError

_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def read_tensors(folder: Path) -> dict[str, HostArray]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ModelError("the folder has no model.safetensors; pickled weights are never opened")
    tensors: dict[str, HostArray] = {}
    for file in files:
        try:
            tensors |= safetensors.numpy.load_file(file)
        except (safetensors.SafetensorError, TypeError, AttributeError, ValueError) as error:
            raise ModelError(f"{file.name} is truncated, damaged or of an unknown type ({error})") from None
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, HostArray], dtype: str) -> None:
    narrowed = {name: np.ascontiguousarray(array, _TYPES[dtype]) for name, array in tensors.items()}
    path.write_bytes(safetensors.numpy.save(narrowed, metadata={"format": "pt"}))
