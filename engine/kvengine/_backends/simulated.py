"""A device for machines without one: a strict subset of CuPy's interface, computed by NumPy.

Code that runs here moves no data by accident and calls nothing that CuPy lacks.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from kvengine._backends.base import HostArray, Shape
from kvengine._backends.cpu import CPU
from kvengine._backends.cuda import DeviceBackend
from kvengine._errors import BackendError

_UNARY = ("absolute", "cos", "exp", "floor", "log", "log1p", "negative", "rint", "sign", "sin", "sqrt", "tanh")
_BINARY = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "logaddexp", "matmul"),
    *("greater", "greater_equal", "less", "less_equal", "equal"),
)

SIMULATED_FUNCTIONS: Mapping[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(_UNARY, (1, ("out",))),
    **dict.fromkeys(_BINARY, (2, ("out",))),
    "argsort": (1, ("axis",)),
    "ascontiguousarray": (1, ()),
    "concatenate": (1, ("axis", "out")),
    "copyto": (2, ()),
    "empty": (1, ("dtype",)),
    "sort": (1, ("axis",)),
    "sum": (1, ("axis",)),
    "where": (3, ()),
    "zeros": (1, ("dtype",)),
}
"""The namespace's functions, besides `fuse`: how many positional arguments each takes, and which keywords."""

SIMULATED_METHODS: Mapping[str, tuple[int, tuple[str, ...]]] = {
    "astype": (1, ("copy",)),
    "copy": (0, ()),
    "fill": (1, ()),
    "max": (0, ("axis", "keepdims")),
    "mean": (0, ("axis", "keepdims")),
    "reshape": (8, ()),
    "sum": (0, ("axis", "keepdims", "out")),
    "take": (1, ("axis", "out")),
    "transpose": (8, ()),
    "view": (1, ()),
}
"""The same for the methods of an array, besides `get`, `set`, indexing and arithmetic."""

_FUSIBLE = {
    *(getattr(np, name) for name in (*_UNARY, *_BINARY, "sum", "where") if name != "matmul"),
    *(getattr(np.ndarray, f"__{form}{name}__") for name in ("add", "sub", "mul", "truediv") for form in ("", "r", "i")),
    *(getattr(np.ndarray, f"__{name}__") for name in ("neg", "pow", "lt", "le", "gt", "ge", "eq", "ne")),
}


class SimulatedCupy:
    """Stands where the `cupy` module would."""

    _started_in: int | None = None
    """The process that first used any simulated device. A fork inherits this, as it inherits a dead CUDA."""

    def __init__(self) -> None:
        self.launches = 0
        self._fusing = False
        self.require_own_process()

    def require_own_process(self) -> None:
        if SimulatedCupy._started_in is None:
            SimulatedCupy._started_in = os.getpid()
        if SimulatedCupy._started_in != os.getpid():
            raise BackendError(
                "the device was started before this process was forked, and cannot be used in it; "
                "start it after the fork, or spawn the process"
            )

    def fuse(self, *, kernel_name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return lambda function: partial(self._launch_fused, function)

    def _launch_fused(self, function: Callable[..., Any], *args: Any) -> Any:
        self._open(args)
        if self._fusing:
            return function(*args)
        launches, self._fusing = self.launches, True
        try:
            return function(*args)
        finally:
            self.launches, self._fusing = launches + 1, False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in SIMULATED_FUNCTIONS:
            raise AttributeError(f"the simulated device has no function {name!r}")
        function = _aligned_empty if name == "empty" else getattr(np, name)

        def checked(*args: Any, **kwargs: Any) -> Any:
            _check_signature(name, SIMULATED_FUNCTIONS[name], args, kwargs)
            if name not in ("empty", "zeros") and not _holds_array(args):
                raise BackendError(f"{name} was given no device array")
            return self.call(function, args, kwargs, launch=name != "empty")

        setattr(self, name, checked)
        return checked

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, launch: bool = True
    ) -> Any:
        self.require_own_process()
        if self._fusing and function not in _FUSIBLE:
            raise BackendError(f"{function.__name__} cannot be part of a fused kernel")
        result = function(*map(self._open, args), **{key: self._open(value) for key, value in kwargs.items()})
        self.launches += launch
        return None if result is None else DeviceArray(self, np.asarray(result))

    def _open(self, value: Any) -> Any:
        if isinstance(value, DeviceArray):
            if value.device is not self:
                raise BackendError("arrays of two devices were mixed in one call")
            return value._data
        if isinstance(value, np.ndarray):
            raise BackendError("a host array was given to a device call; upload it first")
        if isinstance(value, tuple | list):
            return type(value)(map(self._open, value))
        return value


def _aligned_empty(shape: Shape, dtype: Any) -> HostArray:
    data: HostArray = CPU.empty(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
    return data


def _holds_array(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_array, value))
    return isinstance(value, DeviceArray | np.ndarray)


def _check_signature(
    name: str, signature: tuple[int, tuple[str, ...]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    n_positional, keywords = signature
    if len(args) > n_positional or not kwargs.keys() <= set(keywords):
        raise BackendError(f"on a device, {name} takes {n_positional} positional arguments and the keywords {keywords}")


def _operator(name: str) -> Callable[..., Any]:
    def apply(self: "DeviceArray", *others: Any) -> Any:
        return self.device.call(getattr(np.ndarray, name), (self, *others), {})

    return apply


class DeviceArray:
    __slots__ = ("_data", "device")

    def __init__(self, device: SimulatedCupy, data: HostArray) -> None:
        self.device = device
        self._data = data

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "nbytes"):
            return getattr(self._data, name)
        if name == "T":
            return DeviceArray(self.device, self._data.T)
        if name not in SIMULATED_METHODS:
            raise AttributeError(f"a simulated device array has no attribute {name!r}")

        def checked(*args: Any, **kwargs: Any) -> Any:
            _check_signature(name, SIMULATED_METHODS[name], args, kwargs)
            result = self.device.call(getattr(np.ndarray, name), (self, *args), kwargs, launch=False)
            self.device.launches += result is None or not np.may_share_memory(result._data, self._data)
            return result

        return checked

    def get(self) -> HostArray:
        self.device.require_own_process()
        return self._data.copy()

    def set(self, values: HostArray) -> None:
        self.device.require_own_process()
        if not isinstance(values, np.ndarray) or (values.shape, values.dtype) != (self.shape, self.dtype):
            raise BackendError("set takes a host array of the same shape and type")
        if not self._data.flags.c_contiguous:
            raise BackendError("set needs a contiguous device array")
        self._data[...] = values

    def __getitem__(self, index: Any) -> Any:
        return self.device.call(np.ndarray.__getitem__, (self, index), {}, launch=self._gathers(index))

    def __setitem__(self, index: Any, values: Any) -> None:
        self._gathers(index)
        self.device.call(np.ndarray.__setitem__, (self, index, values), {})

    def _gathers(self, index: Any) -> bool:
        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(item, list) or (isinstance(item, DeviceArray) and item.dtype == bool) for item in items):
            self._transfer()  # a list is uploaded; a mask is counted on the host
        return any(isinstance(item, DeviceArray) for item in items)

    def __len__(self) -> int:
        return len(self._data)

    def _transfer(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BackendError("implicit transfer between the host and the device; upload or download the array")

    __array__ = __array_ufunc__ = __array_function__ = _transfer
    __bool__ = __int__ = __float__ = __index__ = __iter__ = _transfer

    __add__, __radd__, __iadd__ = map(_operator, ("__add__", "__radd__", "__iadd__"))
    __sub__, __rsub__, __isub__ = map(_operator, ("__sub__", "__rsub__", "__isub__"))
    __mul__, __rmul__, __imul__ = map(_operator, ("__mul__", "__rmul__", "__imul__"))
    __truediv__, __rtruediv__, __itruediv__ = map(_operator, ("__truediv__", "__rtruediv__", "__itruediv__"))
    __neg__, __pow__, __matmul__ = map(_operator, ("__neg__", "__pow__", "__matmul__"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_operator, ("__eq__", "__ne__"))


def simulated_backend(
    name: str = "simulated", *, without: Iterable[str] = (), capacity: int | None = None
) -> DeviceBackend:
    """A new simulated device that lacks the ops named in `without` and holds at most `capacity` bytes."""
    xp = SimulatedCupy()
    limit = CPU.available() if capacity is None else capacity
    return DeviceBackend(name, xp, available=lambda: limit, launches=lambda: xp.launches, without=without)
