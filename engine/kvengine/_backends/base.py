"""What the engine needs from a place that stores arrays and computes on them."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""An array of some backend: NumPy's, CuPy's or the simulated device's."""

HostArray: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 64
POISON = 0xFF
"""A byte that reads as NaN in every float type and as -1 in every integer type."""


@dataclass(frozen=True)
class Traffic:
    """Work asked of a device. Only the simulated device can see launches; elsewhere they stay 0."""

    launches: int = 0
    uploads: int = 0
    downloads: int = 0
    synchronisations: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class Backend(Protocol):
    name: str
    xp: Any
    """The array namespace that kernels compute with."""
    on_host: bool
    """Whether its arrays are NumPy arrays, which need no transfer."""

    def supports(self, op: str) -> bool:
        """Whether the op of this name can run here. The scheduler sends the others to the CPU."""

    def available(self) -> int | None:
        """How many bytes could be allocated at most, if that is known."""

    def empty(self, nbytes: int) -> Array:
        """Uninitialised bytes that start at a multiple of `ALIGNMENT`."""

    def upload(self, target: Array, values: HostArray) -> None:
        """Overwrite a contiguous array of this backend."""

    def download(self, source: Array) -> HostArray:
        """A copy on the host."""

    def traffic(self) -> Traffic:
        """The totals since this backend was made."""


def to_backend(backend: Backend, values: HostArray) -> Array:
    """`values` as a short-lived array of `backend`."""
    if backend.on_host:
        return values
    target = backend.xp.empty(values.shape, dtype=values.dtype)
    backend.upload(target, values)
    return target


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def typed(buffer: Array, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A view of some bytes of `buffer` as a tensor."""
    nbytes = dtype.itemsize
    for extent in shape:
        nbytes *= extent
    return buffer[offset : offset + nbytes].view(dtype).reshape(shape)
