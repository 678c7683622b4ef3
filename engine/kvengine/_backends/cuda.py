"""The device backend. It runs on CuPy, or on the simulated device's copy of CuPy's interface."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kvengine._backends.base import Array, HostArray, Traffic
from kvengine._backends.fused import fused
from kvengine._errors import BackendError


class DeviceBackend:
    on_host = False

    def __init__(
        self,
        name: str,
        xp: Any,
        *,
        available: Callable[[], int | None],
        launches: Callable[[], int] = lambda: 0,
        without: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.xp = xp
        self._available = available
        self._launches = launches
        self._without = frozenset(without)
        self._transfers = Traffic()

    def supports(self, op: str) -> bool:
        return op not in self._without

    def available(self) -> int | None:
        return self._available()

    def empty(self, nbytes: int) -> Array:
        return self.xp.empty((nbytes,), dtype=np.uint8)  # CuPy's pool aligns to 512 bytes

    def upload(self, target: Array, values: HostArray) -> None:
        target.set(np.ascontiguousarray(values, dtype=target.dtype))
        self._transfers += Traffic(uploads=1, uploaded_bytes=target.nbytes)

    def download(self, source: Array) -> HostArray:
        values: HostArray = source.get()  # waits for all queued work
        self._transfers += Traffic(downloads=1, synchronisations=1, downloaded_bytes=values.nbytes)
        return values

    def traffic(self) -> Traffic:
        return dataclasses.replace(self._transfers, launches=self._launches())


_REMEDY = (
    "In a clone of kvcheck, run `pip install '.[cuda12]'` or `pip install '.[cuda13]'`, which bring CuPy and the "
    "toolkit. Choose the CUDA version that `nvidia-smi` shows, and uninstall any other cupy package first"
)


def cuda_backend() -> DeviceBackend:
    if os.environ.get("CUPY_TF32", "0") not in ("", "0"):
        raise BackendError("CUPY_TF32 is set, and TF32 rounds a thousand times more than the checks allow: unset it")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise BackendError(f"the cuda backend needs CuPy, which is missing ({error}). {_REMEDY}") from None
    try:
        free_memory = cupy.cuda.runtime.memGetInfo
        free_memory()
    except RuntimeError as error:
        raise BackendError(
            f"CuPy is installed, but a CUDA device is missing ({error}). "
            "`nvidia-smi` must list a card, and a CUDA version no lower than that in the cupy package's name"
        ) from None
    _probe(cupy)
    pool = cupy.get_default_memory_pool()
    return DeviceBackend("cuda", cupy, available=lambda: int(free_memory()[0] + pool.free_bytes()))


@fused
def _plus_one(xp: Any, x: Array) -> Array:
    return x + 1


def _probe(cupy: Any) -> None:
    """CuPy loads the toolkit's compiler and cuBLAS only when it first needs them, which would be inside a case."""
    task = "compile a kernel"
    try:
        ones = _plus_one(cupy, cupy.zeros((2, 2), dtype=np.float32))
        task = "multiply matrices"
        cupy.matmul(ones, ones).get()
    except Exception as error:  # the loaders and the compiler raise errors with no other base in common
        raise BackendError(
            f"CuPy sees a card, but cannot {task} ({type(error).__name__}: {error}). "
            f"The CUDA Toolkit seems to be missing, or of another version. {_REMEDY}"
        ) from None
