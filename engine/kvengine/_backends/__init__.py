"""Backends, by name."""

from collections.abc import Callable

from kvengine._backends.base import Backend
from kvengine._backends.cpu import CPU
from kvengine._backends.cuda import cuda_backend
from kvengine._backends.simulated import simulated_backend
from kvengine._errors import BackendError, unknown

_FACTORIES: dict[str, Callable[[], Backend]] = {
    "cpu": lambda: CPU,
    "cuda": cuda_backend,
    "simulated": simulated_backend,
}


def get_backend(name: str) -> Backend:
    """The backend `cpu`, `cuda` or `simulated`. Raises `BackendError` if this machine cannot run it."""
    if name not in _FACTORIES:
        raise BackendError(unknown("backend", name, _FACTORIES))
    return _FACTORIES[name]()
