"""The one way to allocate: declare tensors, ask what they need, allocate exactly that."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from kvengine._backends.base import POISON, Array, Backend, Shape, aligned, typed
from kvengine._backends.cpu import CPU
from kvengine._errors import BackendError


class Storage:
    """A declared tensor. It has no memory until `allocate` gives it an `array`."""

    __slots__ = ("_start", "array", "backend", "dtype", "name", "nbytes", "part", "shape")
    array: Array
    _start: tuple[Array, int]  # its buffer, and its offset there

    def __init__(
        self, name: str, shape: Shape, dtype: DTypeLike = np.float32, backend: Backend = CPU, part: str = ""
    ) -> None:
        if any(extent < 0 for extent in shape):
            raise BackendError(f"tensor {name!r} has the impossible shape {shape}")
        self.name = name
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.backend = backend
        self.part = part
        self.nbytes = aligned(math.prod(shape) * self.dtype.itemsize)


def _by_backend(tensors: Iterable[Storage]) -> dict[Backend, list[Storage]]:
    groups: dict[Backend, list[Storage]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.backend, []).append(tensor)
    if len({backend.name for backend in groups}) < len(groups):
        raise BackendError("two backends have the same name")
    return groups


def bytes_needed(tensors: Iterable[Storage]) -> dict[str, int]:
    """The bytes that `allocate` would take, padding included, by backend name."""
    return {backend.name: sum(t.nbytes for t in group) for backend, group in _by_backend(tensors).items()}


def allocate(tensors: Iterable[Storage], *, fill: float | None = None) -> dict[str, Array]:
    """Give every tensor its `array`, from one aligned buffer a backend, and return the buffers by backend name.

    The contents are undefined unless `fill` is given. NaN puts -1 in integer tensors. If one backend lacks the
    room, no tensor gets memory.
    """
    groups = _by_backend(tensors)
    sizes = {backend: sum(t.nbytes for t in group) for backend, group in groups.items()}
    for backend, size in sizes.items():
        available = backend.available()
        if available is not None and size > available:
            raise BackendError(f"{size:,} bytes are needed on {backend.name}, which has {available:,}")
    try:
        buffers = {backend: backend.empty(size) for backend, size in sizes.items()}
    except MemoryError as error:
        raise BackendError(f"{sum(sizes.values()):,} bytes could not be allocated: {error}") from None
    for backend, group in groups.items():
        offset = 0
        for tensor in group:
            tensor.array = typed(buffers[backend], offset, tensor.shape, tensor.dtype)
            tensor._start = (buffers[backend], offset)
            offset += tensor.nbytes
        if fill is not None:
            _fill(buffers[backend], group, fill)
    return {backend.name: buffer for backend, buffer in buffers.items()}


def overlay(tensor: Storage, first: Storage) -> None:
    """Give `tensor` the memory of `first`, and of as many of the tensors allocated after that as it needs."""
    tensor.array = typed(*first._start, tensor.shape, tensor.dtype)


def _fill(buffer: Array, tensors: list[Storage], value: float) -> None:
    if value == 0 or math.isnan(value):  # the same byte in every type: one pass
        buffer.fill(0 if value == 0 else POISON)
    else:
        for tensor in tensors:
            tensor.array.fill(value)
