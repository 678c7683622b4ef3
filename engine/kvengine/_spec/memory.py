"""What each layer remembers. The engine composes its memory from this, and the oracle reads the same."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kvengine._backends.base import Shape
from kvengine._errors import ModelError

MemoryKind = Literal["kv", "iswa", "sparse", "recurrent", "hybrid"]


@dataclass(frozen=True)
class Rope:
    """Rotates pair i of a head by its position times `frequencies[i]`."""

    frequencies: tuple[float, ...]
    interleaved: bool = False
    """Whether pairs are neighbours. If not, they are half the rotated slice apart."""
    offset: int = 0
    """Where the rotated slice starts in the head."""
    gain: float = 1.0
    """YaRN's factor on the rotated slice's part of a score. The block applies it, so no memory needs to."""
    axes: tuple[int, ...] = ()
    """For each pair, what a patch of an image adds to its position: 0 nothing, 1 its row, 2 its column."""

    @classmethod
    def of(cls, width: int, base: float, *, stretch: float = 1.0, interleaved: bool = False, offset: int = 0) -> "Rope":
        return cls(tuple(base ** (-i / width) / stretch for i in range(0, width, 2)), interleaved, offset)


@dataclass(frozen=True)
class Window:
    """A token sees the last `size` positions, its own included; if `chunked`, its own block of `size` positions."""

    size: int
    chunked: bool = False


@dataclass(frozen=True)
class IndexerSpec:
    """Sparse attention: a token attends to the `top_k` that score highest in `Graph.select`, itself perhaps not."""

    layer: int
    """The layer that keeps the index keys, and chooses. Later layers may follow its choice."""
    width: int
    top_k: int
    rope: Rope | None = None

    def __post_init__(self) -> None:
        if self.top_k < 1:
            raise ModelError(f"an indexer's top_k must be at least 1, not {self.top_k}")


@dataclass(frozen=True)
class AttentionSpec:
    layer: int
    n_head_kv: int
    key_width: int
    value_width: int
    scale: float
    """Multiplies the scores."""
    rope: Rope | None = None
    window: Window | None = None
    softcap: float | None = None
    """Scores become `softcap * tanh(score / softcap)`."""
    slopes: tuple[float, ...] | None = None
    """ALiBi: each query head's score falls by its slope for each position of distance."""
    source: int | None = None
    """An earlier layer whose keys and values this one reads, instead of having its own."""
    indexer: IndexerSpec | None = None


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state, which starts as zeros."""

    layer: int
    name: str
    shape: Shape


@dataclass(frozen=True)
class MemorySpec:
    attention: tuple[AttentionSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()
    n_positions: int = 2**31 - 1
    """Positions must stay below this: the length of a learned table, if there is one."""
    compose: Callable[[Any], Sequence[Any]] | None = None
    """A user's own memory: given a `MemorySetup`, it returns the `MemoryPart`s."""
    patch_width: int = 0
    """If the model takes images, the width of a patch's embedding. Its positions may then skip, as after an image."""

    def __post_init__(self) -> None:
        own = {spec.layer: spec for spec in self.attention if spec.source is None}
        for spec in self.attention:
            if spec.source is not None and (spec.source not in own or own[spec.source].window != spec.window):
                raise ModelError(
                    f"layer {spec.layer} reads the keys of layer {spec.source}, which must be loaded, "
                    "have keys of its own and have the same window"
                )
        choosers = {spec.layer: (spec.indexer, spec.window) for spec in self.attention}
        for spec in self.attention:
            if spec.indexer and choosers.get(spec.indexer.layer) != (spec.indexer, spec.window):
                raise ModelError(
                    f"layer {spec.layer} follows the indexer of layer {spec.indexer.layer}, which must be loaded, "
                    "and have the same indexer and window"
                )

    @functools.cached_property
    def windows(self) -> tuple[Window, ...]:
        return tuple(dict.fromkeys(spec.window for spec in self.attention if spec.window))

    @property
    def indexers(self) -> tuple[IndexerSpec, ...]:
        return tuple(dict.fromkeys(spec.indexer for spec in self.attention if spec.indexer))

    @property
    def kind(self) -> MemoryKind:
        if self.states:
            return "hybrid" if self.attention else "recurrent"
        return "iswa" if self.windows else "sparse" if self.indexers else "kv"

    def only(self, layers: Collection[int]) -> "MemorySpec":
        return replace(
            self,
            attention=tuple(spec for spec in self.attention if spec.layer in layers),
            states=tuple(spec for spec in self.states if spec.layer in layers),
        )
