"""The interface of one part of a memory: a KV cache, a window cache, recurrent state, or a user's own.

`Memory` validates each call and keeps the positions. Parts see tokens by their index in the sequence. Every change
goes to a `Draft`, which may refuse it; drafts are applied only once every part has accepted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from kvengine._backends.base import Backend, HostArray
from kvengine._graph.builder import Tensor
from kvengine._graph.ops import Recurrence
from kvengine._graph.recorder import Recorder
from kvengine._graph.storage import Storage
from kvengine._options import MemoryOptions
from kvengine._spec.memory import MemorySpec


@dataclass(frozen=True)
class MemorySetup:
    spec: MemorySpec
    options: MemoryOptions
    place: Callable[[str, int], Backend]
    """The backend for a tensor of this name and layer."""


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive tokens of one sequence, or of several that have the same history."""

    seqs: tuple[int, ...]
    start: int
    """The first token's position."""
    rows: Sequence[int]
    """The tokens' indices in the batch."""
    places: Sequence[tuple[int, int]] = ()
    """If they are patches of an image, the row and column of each. They then all have the position `start`."""

    @property
    def positions(self) -> Sequence[int]:
        return [self.start] * len(self.rows) if self.places else range(self.start, self.start + len(self.rows))


class Draft(Protocol):
    """Changes that have not happened yet. Any method but `apply` may raise `Refused`."""

    def append(self, runs: Sequence[Run]) -> Mapping[str, HostArray]:
        """Place a micro-batch, and return the part's inputs to the graph. The positions do not yet include it."""

    def remove(self, seq: int, span: slice) -> None:
        """Drop these tokens. Here and below, the positions are already the new ones."""

    def copy(self, src: int, dst: int, span: slice) -> None:
        """Replace `dst` with these tokens of `src`."""

    def move(self, seq: int, deltas: HostArray) -> None:
        """Each token's position has changed by its delta."""

    def load(self, seqs: Sequence[int], saved: Mapping[str, HostArray]) -> None:
        """Replace the sequences with what `MemoryPart.save` returned for as many."""

    def apply(self) -> None: ...


class MemoryPart(Protocol):
    """A part may also have `save_on_device`, a `save` that downloads nothing; and `keeps_all = True` if it can lose
    any tail, so that a partial snapshot leaves it out.
    """

    name: str
    """Unique in its memory. It prefixes the part's inputs and saved arrays."""

    def tensors(self) -> Sequence[Storage]:
        """Declared here, allocated by the context."""

    def draft(self, positions: Sequence[tuple[int, ...]]) -> Draft:
        """`positions[seq]` is kept up to date while the draft is edited."""

    def first_held(self, seq: int) -> int:
        """The index from which no token of the sequence has been evicted."""

    def save(self, seqs: Sequence[int]) -> Mapping[str, HostArray]: ...

    def poison(self) -> None:
        """Overwrite whatever no sequence holds."""


class AttentionPart(MemoryPart, Protocol):
    attention_layers: Sequence[int]

    def attend(
        self, g: Recorder, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        """Record the nodes of `Graph.attend`."""


@runtime_checkable
class SparsePart(AttentionPart, Protocol):
    def select(self, g: Recorder, layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None:
        """Record the nodes of `Graph.select`."""


class RecurrentPart(MemoryPart, Protocol):
    """With such a part, all runs of a micro-batch have the same length."""

    state_layers: Sequence[int]

    def recur(
        self,
        g: Recorder,
        layer: int,
        state: str,
        recurrence: Recurrence,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
    ) -> Tensor:
        """Record the nodes of `Graph.recur`."""
