"""Safetensors files, including bfloat16, which NumPy lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from kvengine._backends.base import HostArray, Shape
from kvengine._errors import ModelError

_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


class TensorFiles:
    """The safetensors files of a folder. Only their headers are read until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        files = [folder / "model.safetensors"]
        if not files[0].exists():
            files = sorted(folder.glob("model*-of-*.safetensors"))
        if not files:
            raise ModelError("the folder has no model.safetensors; pickled weights are never opened")
        self.shapes: dict[str, Shape] = {}
        self._holders: dict[str, Any] = {}
        for file in files:
            try:
                holder: Any = safetensors.safe_open(file, "numpy")
            except safetensors.SafetensorError as error:
                raise ModelError(f"{file.name} is truncated or damaged ({error})") from None
            for name in holder.keys():  # noqa: SIM118 (it is no mapping)
                self.shapes[name] = tuple(holder.get_slice(name).get_shape())
                self._holders[name] = holder

    def values(self, name: str) -> HostArray:
        holder = self._holders[name]
        if (kind := holder.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise ModelError(f"{name} is of type {kind}, which cannot be read")
        array: HostArray = holder.get_tensor(name).astype(np.float32, copy=False)
        return array


def write_tensors(path: Path, tensors: Mapping[str, HostArray], dtype: str) -> None:
    narrowed = {name: np.ascontiguousarray(array, _TYPES[dtype]) for name, array in tensors.items()}
    path.write_bytes(safetensors.numpy.save(narrowed, metadata={"format": "pt"}))
