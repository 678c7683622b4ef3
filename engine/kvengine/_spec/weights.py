"""Declaring a weight. Readers, writers and the random fill all work from the declaration."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvengine._backends.base import HostArray, Shape


class Role(enum.Enum):
    """What a weight does, which decides its random values."""

    EMBEDDING = "embedding"
    PROJECTION = "projection"
    """Its last axis is summed over."""
    NORM = "norm"
    """A multiplier near one."""
    BIAS = "bias"
    DECAY = "decay"
    """A negative rate, at which a recurrent state forgets."""


@dataclass(frozen=True)
class Transform:
    """An invertible change from a weight's GGUF layout, which the engine uses, to its Hugging Face layout."""

    to_hf: Callable[[HostArray], HostArray] = lambda array: array
    from_hf: Callable[[HostArray], HostArray] = lambda array: array
    """Its result is reshaped to the declared shape."""


@dataclass(frozen=True)
class Weight:
    name: str
    """The GGUF name. The weights of layer N start with `blk.N.`."""
    shape: Shape
    role: Role
    hf: str | None = None
    """The Hugging Face name. Weights with the same one are joined along `hf_axis`, in the order of declaration."""
    transform: Transform = Transform()
    hf_axis: int = 0
    gain: float | tuple[float, ...] = 1.0
    """Multiplies its random values. A matrix may have one for each row."""
    hf_shape: Shape | None = None
    """What the joined weights are reshaped to, so that they can be interleaved."""
    hf_parts: Sequence[object] = ()
    """If Hugging Face keeps a tensor for each index of the first axis: what stands for `{}` in each one's name."""
    unused: bool = False
    """The graph never reads it, but some engine wants it in the file. A file may lack it."""

    @property
    def layer(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None
