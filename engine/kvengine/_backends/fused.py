"""Several array calls as one kernel, which CuPy compiles from the Python function that NumPy runs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kvengine._backends.base import Array


def can_fuse(xp: Any) -> bool:
    return xp is not np and hasattr(xp, "fuse")


def fused(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `function(xp, *arguments)` one launch on a device. The arguments are arrays, numbers or None.

    It may compute element by element, and then either write to an argument or return one result, which may be an
    `xp.sum` along an axis. It may not index, reshape, or read a shape.
    """

    @functools.wraps(function)
    def launch(xp: Any, *arguments: Any) -> Array:
        if xp is np or not can_fuse(xp):
            return function(xp, *arguments)
        return _kernel(xp, function)(*[np.float32(x) if isinstance(x, int | float) else x for x in arguments])

    return launch


@functools.lru_cache(maxsize=1024)
def _kernel(xp: Any, function: Callable[..., Array]) -> Any:
    return xp.fuse(kernel_name=f"fused_{function.__name__.strip('_<>')}")(functools.partial(function, xp))
