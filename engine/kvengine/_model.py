"""A model: an architecture, its hyperparameters and its weights."""

import functools
import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from kvengine import _formats
from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._formats.contents import Contents
from kvengine._formats.tokenizer_files import read_tokenizer
from kvengine._graph.storage import Storage, allocate
from kvengine._likeness import Likeness, choices, constants, likeness_of
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams
from kvengine._spec.tokenizer import Tokenizer
from kvengine._spec.weights import Weight


class Model:
    """Immutable, so any number of contexts can share one."""

    def __init__(
        self,
        architecture: Architecture[Any],
        hparams: HParams,
        values: Callable[[Weight], HostArray],
        *,
        layers: Collection[int] | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`values` is asked once for each weight. With `layers`, the other layers are left out."""
        every = range(hparams.n_layer)
        if layers is not None and (not layers or not set(layers) <= set(every)):
            raise ModelError(f"the layers {sorted(layers)} are not among this model's, 0 to {hparams.n_layer - 1}")
        self.architecture = architecture
        self.hparams = hparams
        self.tokenizer = tokenizer
        """Written by `save`. `load` leaves it None, and `save` then reads that of the file."""
        self.path: Path | None = None
        """The file or folder that `load` read it from."""
        self.layers = tuple(every if layers is None else sorted(set(layers)))
        self.memory_spec = architecture.create_memory(hparams).only(self.layers)
        self.declarations = tuple(w for w in architecture.load_tensors(hparams) if w.layer in (None, *self.layers))
        # Vectors go last, so that no bias parts the matrices that one product can take together.
        by_rank = sorted(self.declarations, key=lambda weight: len(weight.shape) == 1)
        self._storage = {weight.name: Storage(weight.name, weight.shape) for weight in by_rank}
        allocate(self._storage.values())
        for weight in self.declarations:
            array, tensor = values(weight), self._storage[weight.name]
            if array.shape != weight.shape:
                raise ModelError(f"{weight.name} has the shape {array.shape}, where {weight.shape} is needed")
            tensor.array[...] = array
            tensor.array.flags.writeable = False
        self.weights: Mapping[str, HostArray] = MappingProxyType(
            {weight.name: self._storage[weight.name].array for weight in self.declarations}
        )
        """Float32, by GGUF name."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, layers: Collection[int] | None = None) -> "Model":
        """Open a GGUF file or a Hugging Face folder. Quantised weights become float32."""
        try:
            model = cls(*_formats.read(Path(path)), layers=layers)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None
        model.path = Path(path)
        return model

    def save(self, path: str | os.PathLike[str], *, dtype: str = "f32") -> None:
        """Write a GGUF file if `path` ends in .gguf, else a Hugging Face folder. It appears whole or not at all."""
        if len(self.layers) < self.hparams.n_layer:
            raise ModelError("a model that was loaded without some of its layers cannot be saved")
        tokenizer = self.tokenizer
        if tokenizer is None and self.path and self.path.exists():
            tokenizer = read_tokenizer(self.path, self.n_vocab)
        _formats.write(Path(path), self._contents(), dtype, tokenizer)

    def only(self, layers: Collection[int]) -> "Model":
        """This model without its other layers."""
        if not set(layers) <= set(self.layers):
            raise ModelError(f"the layers {sorted(layers)} are not among this model's, {list(self.layers)}")
        return Model(*self._contents(), layers=layers)

    def _contents(self) -> Contents:
        return Contents(self.architecture, self.hparams, lambda weight: self.weights[weight.name])

    @property
    def arch(self) -> str:
        return self.architecture.name

    @property
    def n_vocab(self) -> int:
        return self.hparams.n_vocab

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """Equal for models with the same constants and the same weights, bit for bit. A saved state carries it."""
        spec = self.memory_spec
        digest = hashlib.sha256(self.arch.encode())
        for layer in spec.attention:
            window = (layer.window.size, layer.window.chunked) if layer.window else ()
            rates = (*layer.rope.frequencies, layer.rope.gain) if layer.rope else ()
            digest.update(np.array((layer.layer, layer.scale, layer.softcap or 0, *window, *rates), "<f4").tobytes())
        digest.update(choices(spec) + constants(self.hparams))
        for name in sorted(self.weights):
            digest.update(self.weights[name].data)
        return digest.digest()

    @functools.cached_property
    def _likeness(self) -> Likeness:
        return likeness_of(self.architecture, self.hparams, self.memory_spec, self.declarations, self.weights)

    def __repr__(self) -> str:
        return f"<Model {self.arch}, {sum(array.size for array in self.weights.values()):,} weights>"
