"""Checking that a file holds what its architecture computes with, and nothing that would be ignored."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from kvengine._backends.base import Shape
from kvengine._errors import ModelError
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams, Source


def read_hparams(architecture: Architecture[Any], source: Source) -> HParams:
    hp: HParams = architecture.load_hparams(source)
    for key, implied in architecture.implied_keys(hp, source.format or "gguf").items():
        found = source.values.get(key)
        close = (
            isinstance(found, float) and isinstance(implied, int | float) and math.isclose(found, implied, rel_tol=1e-5)
        )
        if found is not None and found != implied and not close:
            raise ModelError(f"{key} is {found!r}, but {architecture.name} is implemented for {implied!r} only")
    return hp


def check_tensors(
    architecture: Architecture[Any], needed: Iterable[tuple[str, Shape]], found: Mapping[str, Shape]
) -> None:
    """After this, a model is no larger than its file allows, so it is safe to allocate."""
    extra = dict(found)
    for name, shape in needed:
        if name not in found:
            raise ModelError(f"the tensor {name} is missing")
        if _squeezed(found[name]) != _squeezed(shape):  # writers differ over axes of length one
            raise ModelError(f"{name} has the shape {found[name]}, where the hyperparameters give {shape}")
        extra.pop(name, None)
    if extra:
        first = next(iter(extra))
        raise ModelError(f"{architecture.name} has no use for {len(extra)} of the tensors, the first being {first!r}")


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)
