"""Checking that a file holds what its architecture computes with, and nothing that would be ignored."""

import math
from collections.abc import Collection
from typing import Any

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


def check_tensors(architecture: Architecture[Any], needed: Collection[str], found: Collection[str]) -> None:
    if missing := [name for name in needed if name not in found]:
        raise ModelError(f"{len(missing)} tensors are missing, the first being {missing[0]}")
    if extra := [name for name in found if name not in needed]:
        raise ModelError(f"{architecture.name} has no use for {len(extra)} of the tensors, the first being {extra[0]}")
