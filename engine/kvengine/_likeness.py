"""Recognising a model that has been through another file format.

A format may store a logarithm for a weight, fold a constant into it, or leave an unused one out. What comes back
computes the same up to rounding, but has another fingerprint, and no hash can forgive rounding. So a likeness hashes
what every format keeps exactly, and carries a few numbers for the rest, which are compared with a tolerance.
"""

import base64
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from kvengine._backends.base import HostArray
from kvengine._errors import ModelError
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams, Source
from kvengine._spec.memory import MemorySpec
from kvengine._spec.weights import Transform, Weight

_ROUNDING = 4e-6
"""A few dozen roundings in float32. Half precision is a hundred times coarser, and makes another model."""


@dataclass(frozen=True)
class Likeness:
    digest: bytes
    numbers: HostArray
    sizes: HostArray
    """What each number's rounding is in proportion to."""

    def __str__(self) -> str:
        return base64.b64encode(self.digest + self.numbers.astype("<f4").tobytes()).decode()

    def matches(self, text: str) -> bool:
        """Whether `text` is the `str` of a like model's likeness."""
        try:
            other = base64.b64decode(text)
        except ValueError:
            return False
        if not other.startswith(self.digest) or len(other) != len(self.digest) + 4 * len(self.numbers):
            return False
        with np.errstate(all="ignore"):
            distances = np.abs(np.frombuffer(other, "<f4", offset=len(self.digest)) - self.numbers)
        return bool((distances <= _ROUNDING * self.sizes).all())


def likeness_of(
    architecture: Architecture[Any],
    hp: HParams,
    spec: MemorySpec,
    declarations: Iterable[Weight],
    values: Mapping[str, HostArray],
) -> Likeness:
    architecture, hp = architecture.canonical(hp)
    digest = hashlib.sha256(architecture.name.encode())
    digest.update(choices(spec) + constants(_as_in_gguf(architecture, hp)))
    pairs = []
    for layer in spec.attention:
        window = (layer.window.size, layer.window.chunked) if layer.window else (0, 0)
        digest.update(np.array((layer.layer, *window), "<i8").tobytes())
        rates = (*layer.rope.frequencies, layer.rope.gain) if layer.rope else ()
        pairs += [(number, abs(number)) for number in (layer.scale, layer.softcap or 0, *rates)]
    for weight in sorted((weight for weight in declarations if not weight.unused), key=lambda weight: weight.name):
        if weight.transform == Transform():
            digest.update(values[weight.name].data)
        else:
            pairs += _sketch(values[weight.name])
    numbers, sizes = np.array(pairs, np.float64).reshape(-1, 2).T
    return Likeness(digest.digest(), numbers, sizes)


def choices(spec: MemorySpec) -> bytes:
    """The whole numbers that change a model's states, and that no weight shows."""
    axes = [axis for layer in spec.attention if layer.rope for axis in layer.rope.axes]
    return np.array([*(indexer.top_k for indexer in spec.indexers), *axes], "<i8").tobytes()


def constants(hp: HParams) -> bytes:
    """The weights show the sizes, but not constants such as eps.

    Leaving out those at their default lets a later version add one without disowning saved states.
    """
    return b"".join(
        field.name.encode() + np.array(value, "<f4").tobytes()
        for field in dataclasses.fields(hp)
        if isinstance(value := getattr(hp, field.name), float)
        and np.float32(value) != np.float32(cast(float, field.default))
    )


def _as_in_gguf(architecture: Architecture[Any], hp: HParams) -> HParams:
    """Without the constants that a GGUF file folds into weights or rotation rates, which are compared anyway."""
    try:
        keys = {key: value for key, value in architecture.file_keys(hp, "gguf").items() if value is not None}
        shapes = {weight.name: weight.shape for weight in architecture.load_tensors(hp)}
        return cast(HParams, architecture.load_hparams(Source(keys, "gguf", shapes)))
    except ModelError:  # no GGUF file can hold this model
        return hp


def _sketch(weight: HostArray) -> Iterator[tuple[float, float]]:
    """Its length, and two sums with random factors, which almost any change moves by about the change's own length."""
    rows = weight.reshape(-1, weight.shape[-1])
    with np.errstate(all="ignore"):
        length = float(np.sqrt(np.einsum("ij,ij", rows, rows, dtype=np.float64)))
        yield length, length
        for seed in (b"first", b"second"):
            factors = np.frombuffer(hashlib.shake_128(seed).digest(2 * sum(rows.shape)), "<i2") / 2**16
            factors += np.copysign(0.5, factors)  # none is near zero, so every number counts
            yield float(factors[: len(rows)] @ np.einsum("ij,j", rows, factors[len(rows) :])), length
