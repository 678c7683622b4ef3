"""Which backend holds each weight and memory tensor."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from kvengine._backends import get_backend
from kvengine._backends.base import Backend
from kvengine._backends.cpu import CPU
from kvengine._errors import OptionError
from kvengine._graph.storage import Storage
from kvengine._model import Model
from kvengine._spec.weights import Role


class Placement:
    def __init__(
        self, model: Model, backend: str | Backend, n_gpu_layers: int | None, pin: Mapping[str, str | Backend]
    ) -> None:
        if n_gpu_layers is not None and (type(n_gpu_layers) is not int or n_gpu_layers < 0):
            raise OptionError(f"n_gpu_layers must be a whole number from 0, or None for all, not {n_gpu_layers!r}")
        self._model = model
        self.backends = {b.name: b for b in (CPU, backend, *pin.values()) if not isinstance(b, str)}
        self._device = self._find(backend)
        self._offloaded = model.layers[::-1][:n_gpu_layers]  # the last layers, as in llama.cpp
        self._pins = {pattern: self._find(choice) for pattern, choice in pin.items()}

    def pinned(self, name: str) -> Backend | None:
        return next((backend for pattern, backend in self._pins.items() if fnmatchcase(name, pattern)), None)

    def place(self, name: str, layer: int) -> Backend:
        return self.pinned(name) or (self._device if layer in self._offloaded else CPU)

    def weights(self) -> dict[str, Storage]:
        """Embeddings go with the first layer, and other weights outside the layers with the last."""
        weights = {}
        for weight in self._model.declarations:
            outer = self._model.layers[0 if weight.role is Role.EMBEDDING else -1]
            backend = self.place(weight.name, outer if weight.layer is None else weight.layer)
            weights[weight.name] = Storage(weight.name, weight.shape, "f4", backend, "weights")
        return weights

    def check_pins(self, names: Iterable[str]) -> None:
        known = list(names)
        for pattern in self._pins:
            if not any(fnmatchcase(name, pattern) for name in known):
                raise OptionError(f"the pin {pattern!r} matches no weight, memory tensor or node that can be moved")

    def _find(self, choice: str | Backend) -> Backend:
        if isinstance(choice, str) and choice not in self.backends:
            self.backends[choice] = get_backend(choice)
        return self.backends[choice] if isinstance(choice, str) else choice
