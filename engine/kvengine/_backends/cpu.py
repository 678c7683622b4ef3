"""The NumPy backend."""

import os
from typing import Any

import numpy as np

from kvengine._backends.base import ALIGNMENT, Array, HostArray, Traffic


class CpuBackend:
    name = "cpu"
    xp: Any = np
    on_host = True

    def supports(self, op: str) -> bool:
        return True

    def available(self) -> int | None:
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, ValueError):  # Windows has no sysconf
            return None

    def empty(self, nbytes: int) -> Array:
        padded = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % ALIGNMENT
        return padded[start : start + nbytes]

    def upload(self, target: Array, values: HostArray) -> None:
        target[...] = values

    def download(self, source: Array) -> HostArray:
        return np.array(source)

    def traffic(self) -> Traffic:
        return Traffic()


CPU = CpuBackend()
