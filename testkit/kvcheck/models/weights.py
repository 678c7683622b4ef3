"""Random weights that make cache faults visible.

The usual N(0, 0.02) leaves a layer's output tiny beside its input, so a wrong key barely reaches the logits. Here
every projection keeps the variance of its input, and states forget slowly.

The values come from SHAKE-128 and exactly rounded arithmetic, so no NumPy version or platform changes a byte.
"""

import functools
import hashlib
import math

import numpy as np

from kvengine.ext import HostArray, Role, Weight

_MOST_REMEMBERED = 2**15
"""Numbers in one weight. The models of a run differ in a few settings, and share most of their weights."""


def _stream(key: str, n_bytes: int) -> bytes:
    return hashlib.shake_128(key.encode()).digest(n_bytes)


_remembered_stream = functools.lru_cache(maxsize=512)(_stream)


def random_values(weight: Weight, seed: int) -> HostArray:
    size = math.prod(weight.shape)
    stream = (_remembered_stream if size <= _MOST_REMEMBERED else _stream)(f"{seed}:{weight.name}", 2 * size)
    uniform = np.frombuffer(stream, "<i2").astype(np.float32).reshape(weight.shape)  # from -2**15 to 2**15
    centre, radius = _range(weight)
    gain = np.array(weight.gain)[..., None]
    values: HostArray = uniform * (gain * radius / 2**15).astype(np.float32) + (gain * centre).astype(np.float32)
    return values


def _range(weight: Weight) -> tuple[float, float]:
    """The centre and the radius. A radius of sqrt(3) gives a variance of one."""
    match weight.role:
        case Role.EMBEDDING:
            return 0.0, math.sqrt(3)
        case Role.PROJECTION:
            return 0.0, math.sqrt(3 / weight.shape[-1])
        case Role.NORM:
            return 1.0, 0.25
        case Role.BIAS:
            return 0.0, 0.25
        case Role.DECAY:
            return -0.06, 0.05  # half-lives of about 8 to 90 tokens
