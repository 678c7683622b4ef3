"""Between the engine's weights, which are laid out as in GGUF, and the tensors of a Hugging Face checkpoint."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvengine._backends.base import HostArray, Shape
from kvengine._errors import ModelError
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams
from kvengine._spec.weights import Weight


@dataclass(frozen=True)
class Bundle:
    """The weights that share a Hugging Face name. They are transformed, joined, reshaped, and then cut into parts."""

    weights: Sequence[Weight]

    @property
    def names(self) -> list[str]:
        first = self.weights[0]
        return [str(first.hf).format(part) for part in first.hf_parts] or [str(first.hf)]

    @property
    def unused(self) -> bool:
        return self.weights[0].unused

    @property
    def size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @property
    def shape(self) -> Shape:
        """Of the tensor under each of the names."""
        first = self.weights[0]
        return (first.hf_shape or self._joined)[bool(first.hf_parts) :]

    def pack(self, values: Callable[[Weight], HostArray]) -> Iterable[tuple[str, HostArray]]:
        joined = np.concatenate([w.transform.to_hf(values(w)) for w in self.weights], self.weights[0].hf_axis)
        return zip(self.names, joined.reshape(-1, *self.shape), strict=True)

    def unpack(self, weight: Weight, tensors: Sequence[HostArray]) -> HostArray:
        joined = (np.stack(tensors) if len(tensors) > 1 else tensors[0]).reshape(self._joined)
        ends = np.cumsum([shape[weight.hf_axis] for shape in self._pieces])
        piece = np.split(joined, ends[:-1], weight.hf_axis)[[w.name for w in self.weights].index(weight.name)]
        return weight.transform.from_hf(piece).reshape(weight.shape)

    @functools.cached_property
    def _pieces(self) -> list[Shape]:
        with np.errstate(all="ignore"):
            return [w.transform.to_hf(np.broadcast_to(np.float32(0), w.shape)).shape for w in self.weights]

    @property
    def _joined(self) -> Shape:
        axis, shape = self.weights[0].hf_axis, list(self._pieces[0])
        shape[axis] = sum(piece[axis] for piece in self._pieces)
        return tuple(shape)


def bundled(architecture: Architecture[Any], hp: HParams) -> list[Bundle]:
    groups: dict[str, list[Weight]] = {}
    for weight in architecture.load_tensors(hp):
        if architecture.hf_type is None or (weight.hf is None and not weight.unused):
            raise ModelError(f"{architecture.name} has no Hugging Face format; use a .gguf file")
        if weight.hf is not None:
            groups.setdefault(weight.hf, []).append(weight)
    return [Bundle(group) for group in groups.values()]
