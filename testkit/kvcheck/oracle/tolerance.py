"""How far rounding may move a row of logits. Each figure is a multiple of the worst error measured for it."""

import math
from dataclasses import dataclass

import numpy as np

from kvcheck.models.protocol import is_trained
from kvcheck.oracle.history import History, Sequence
from kvengine.ext import HostArray, Rope

_COARSE = {"f8_e4m3": 0.4, "q5_1": 0.6, "q5_0": 0.6, "q4_1": 1.5, "iq4_nl": 1.5, "q4_0": 1.5}
ROUNDING = {"f32": 2e-5, "f16": 1e-2, "bf16": 8e-2, "q8_0": 1e-1, **_COARSE}
TRAINED = {"f32": 1e-3, "f16": 3e-2, "bf16": 2.4e-1, "q8_0": 5e-1, **dict.fromkeys(_COARSE, 2.0)}
"""The ceilings for a model from a file. Trained weights have outliers, which amplify a few rows' rounding."""
OVER_FIRST_TOKENS = 8
"""Later rows were measured at up to 2.7 times the worst error of a few first tokens."""
MOST_SHIFTS = 8
"""Each shift re-rounds the keys. The fuzzer stops shifting a sequence after this many, unless they are float32."""


@dataclass(frozen=True)
class Arithmetic:
    """How a target computes, apart from its cache's number format."""

    rounding: str = "f32"
    """The narrowest format that activations pass through."""
    f32_angles: bool = False
    """Whether rotation angles are float32, so that their error grows with the position."""
    trained: bool = False
    """Whether to allow for trained weights, without measuring what they need."""
    half_sums: bool = False
    """Whether attention adds up its values in half precision, so that the error grows with the root of their number."""
    exact_halves: bool = False
    """Whether a frequency that is a power of two comes out exactly, and with it every float32 angle."""
    rounds_batches: bool = False
    """Whether its kernels for many tokens may round more than those for one, as on a GPU. Both are then measured."""
    rounds_alone: bool = False
    """Whether a key or value is rounded by itself as it is stored, so that the same tokens give the same cache."""


def tolerance(history: History, sequence: Sequence, arithmetic: Arithmetic, *, tame: bool = False) -> float:
    """The most that is ever allowed. With `tame`, a model from a file is taken to have no outliers."""
    attention = history.model.memory_spec.attention
    table = TRAINED if arithmetic.trained or (is_trained(history.model) and not tame) else ROUNDING
    cache = table[history.options.coarsest_type if attention else "f32"]
    allowed = max(cache * math.sqrt(1 + sequence.n_shifts / 4), table[arithmetic.rounding])
    allowed = max(allowed, ROUNDING[getattr(history.model, "rounding", "f32")])  # of a model with narrow weights
    if arithmetic.half_sums and attention and sequence.entries:
        allowed = max(allowed, table["f16"] * math.sqrt(sequence.entries[-1].record.depth / 32))
    ropes = [spec.rope for spec in attention if spec.rope] if arithmetic.f32_angles else []
    if ropes and not (arithmetic.exact_halves and sequence.peak <= 2**24 and all(map(_only_halves, ropes))):
        allowed += sequence.peak * 2.0**-22
    return allowed


def _only_halves(rope: Rope) -> bool:
    return all(math.frexp(frequency)[0] in (0, 0.5) for frequency in rope.frequencies)


def relative_errors(got: HostArray, wanted: HostArray) -> HostArray:
    """The relative L2 distance of each row. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    return np.where(np.isnan(errors), np.inf, errors)
