"""Blocks of one weight or none."""

from collections.abc import Callable

from kvengine._blocks.block import Block, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.weights import Role, Transform

AS_IS = Transform()
TRANSPOSED = Transform(lambda weight: weight.swapaxes(-1, -2), lambda weight: weight.swapaxes(-1, -2))

Activation = Callable[[Graph, Tensor], Tensor]
"""Such as `Graph.silu`."""


class Linear(Block):
    def __init__(
        self, at: Name, n_in: int, n_out: int, *, bias: bool = False, gain: float = 1.0, transform: Transform = AS_IS
    ) -> None:
        self.weight = at.weight.declare((n_out, n_in), Role.PROJECTION, gain=gain, transform=transform)
        self.bias = at.bias.declare((n_out,), Role.BIAS, transform=transform) if bias else None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = g.linear(x, g.weight(self.weight.name))
        return x + g.weight(self.bias.name) if self.bias else x


class RMSNorm(Block):
    """Over the last axis. `centred` is for checkpoints that store the weight minus one."""

    def __init__(self, at: Name, width: int, eps: float, *, centred: bool = False, gain: float = 1.0) -> None:
        transform = Transform(lambda w: w - 1, lambda w: w + 1) if centred else AS_IS
        self.weight = at.weight.declare((width,), Role.NORM, transform=transform, gain=gain)
        self.eps = eps

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.rms_norm(x, g.weight(self.weight.name), self.eps)


class LayerNorm(Block):
    def __init__(self, at: Name, width: int, eps: float, *, bias: bool = True, n_group: int = 1) -> None:
        self.n_group = n_group
        self.weight = at.weight.declare((width,), Role.NORM)
        self.bias = at.bias.declare((width,), Role.BIAS) if bias else None
        self.eps = eps

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        weight, (width,) = g.weight(self.weight.name), self.weight.shape
        if self.n_group == 1:
            x = g.layer_norm(x, weight, self.eps)
        else:
            x = (
                g.layer_norm(x.reshape(-1, self.n_group, width // self.n_group), None, self.eps).reshape(-1, width)
                * weight
            )
        return x + g.weight(self.bias.name) if self.bias else x


class Apply(Block):
    """A function without weights, such as an activation, as a block."""

    def __init__(self, function: Activation) -> None:
        self.function = function

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self.function(g, x)


class Scale(Block):
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return x if self.factor == 1 else x * self.factor


class Softcap(Block):
    """Squeezes values smoothly into (-cap, cap). A cap of 0 leaves them alone."""

    def __init__(self, cap: float) -> None:
        self.cap = cap

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.tanh(x * (1 / self.cap)) * self.cap if self.cap else x
