"""What an architecture builds its graph with. The engine records the calls; the oracle evaluates them at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from kvengine._backends.base import Shape
from kvengine._errors import ModelError
from kvengine._graph import ops
from kvengine._graph.ops import Op, Recurrence


class Tensor(Protocol):
    """A weight, or an activation with tokens on its first axis. Write that axis as -1 in a reshape."""

    @property
    def shape(self) -> Shape: ...
    def reshape(self, *shape: int) -> "Tensor": ...
    def __getitem__(self, index: Any) -> "Tensor": ...
    def __add__(self, other: "Tensor | float") -> "Tensor": ...
    def __sub__(self, other: "Tensor | float") -> "Tensor": ...
    def __mul__(self, other: "Tensor | float") -> "Tensor": ...


class Graph(ABC):
    @abstractmethod
    def apply(self, op: Op, *inputs: Tensor, **params: Any) -> Tensor:
        """Run any op, a user's own included."""

    @abstractmethod
    def weight(self, name: str) -> Tensor:
        """The weight that `load_tensors` declared under this GGUF name."""

    @abstractmethod
    def layers(self) -> Iterator[int]:
        """The indices of the loaded layers. Loop over this, so that a model can be cut down to a few."""

    @abstractmethod
    def tokens(self) -> Tensor:
        """The token ids."""

    @abstractmethod
    def positions(self) -> Tensor:
        """The tokens' positions."""

    def with_patches(self, x: Tensor) -> Tensor:
        """The tokens' embeddings `x`, with each patch of an image in its row. See `MemorySpec.patch_width`."""
        raise ModelError(f"{type(self).__name__} takes no images")

    @abstractmethod
    def outputs(self, x: Tensor) -> Tensor:
        """The rows of `x` that return logits. No call to the memory may follow."""

    @abstractmethod
    def attend(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None = None) -> Tensor:
        """Remember `k` and `v`, and attend over the sequence. All are (tokens, heads, width) and **unrotated**.

        A layer that reads another layer's keys passes None. `sinks` holds one extra score a head.
        """

    def select(self, layer: int, q: Tensor, k: Tensor, weights: Tensor) -> None:
        """Remember the index key `k`, and choose the tokens that each layer with this indexer will attend to.

        A key's score is the sum over the heads of `weights * max(q . k, 0)`. `q` is (tokens, heads, width) and `k`
        has one head, both **unrotated**. `weights` is (tokens, heads).
        """
        raise ModelError(f"{type(self).__name__} has no sparse attention")

    @abstractmethod
    def recur(
        self, layer: int, state: str, recurrence: Recurrence, *inputs: Tensor, weights: Sequence[Tensor] = ()
    ) -> Tensor:
        """Carry the layer's state of this name through the tokens, and return each token's output."""

    def rows(self, table: Tensor, indices: Tensor) -> Tensor:
        return self.apply(ops.ROWS, table, indices)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` times the transpose of an (outputs, inputs) weight."""
        return self.apply(ops.LINEAR, x, weight)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self.apply(ops.RMS_NORM, x, *(() if weight is None else (weight,)), eps=eps)

    def layer_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self.apply(ops.LAYER_NORM, x, *(() if weight is None else (weight,)), eps=eps)

    def unit_length(self, x: Tensor, eps: float) -> Tensor:
        """Along the last axis. `eps` is added to the squared length."""
        width = x.shape[-1]
        return self.rms_norm(x, None, eps / width) * (1 / math.sqrt(width))

    def linear_by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        """(tokens, heads, inputs) through a weight of (heads, outputs, inputs)."""
        return self.apply(ops.LINEAR_BY_HEAD, x, weight)

    def sum(self, x: Tensor) -> Tensor:
        """Over the last axis, which is kept."""
        return self.apply(ops.SUM, x)

    def clamp(self, x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
        return self.apply(ops.CLAMP, x, low=low, high=high)

    def concat(self, *pieces: Tensor) -> Tensor:
        """Join along the last axis."""
        return self.apply(ops.CONCAT, *pieces)

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Consecutive views along the last axis."""
        return [x[..., sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]

    def exp(self, x: Tensor) -> Tensor:
        return self.apply(ops.EXP, x)

    def tanh(self, x: Tensor) -> Tensor:
        return self.apply(ops.TANH, x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.apply(ops.SIGMOID, x)

    def softplus(self, x: Tensor) -> Tensor:
        return self.apply(ops.SOFTPLUS, x)

    def silu(self, x: Tensor) -> Tensor:
        return self.apply(ops.SILU, x)

    def gelu(self, x: Tensor) -> Tensor:
        """The tanh approximation."""
        return self.apply(ops.GELU, x)

    def gelu_erf(self, x: Tensor) -> Tensor:
        return self.apply(ops.GELU_ERF, x)

    def relu_squared(self, x: Tensor) -> Tensor:
        x = self.clamp(x, 0.0)
        return x * x
