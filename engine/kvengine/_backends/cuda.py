"""The device backend. It runs on CuPy, or on the simulated device's copy of CuPy's interface."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kvengine._backends.base import Array, HostArray, Traffic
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


def cuda_backend() -> DeviceBackend:
    if os.environ.get("CUPY_TF32", "0") not in ("", "0"):
        raise BackendError("CUPY_TF32 is set, and TF32 rounds a thousand times more than the checks allow: unset it")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise BackendError(
            f"the cuda backend needs CuPy, which is missing ({error}). In a clone of kvcheck, run "
            "`pip install '.[cuda12]'` or `pip install '.[cuda13]'`, whichever matches your driver"
        ) from None
    try:
        free_memory = cupy.cuda.runtime.memGetInfo
        free_memory()
    except RuntimeError as error:
        raise BackendError(f"CuPy is installed, but a CUDA device is missing ({error})") from None
    pool = cupy.get_default_memory_pool()
    return DeviceBackend("cuda", cupy, available=lambda: int(free_memory()[0] + pool.free_bytes()))
