"""What recurrent mixers share: a short convolution, and a state that decays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvengine._backends.base import Array
from kvengine._backends.fused import fused
from kvengine._blocks.block import Block, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.ops import Recurrence
from kvengine._spec.hparams import HParams, hparam
from kvengine._spec.memory import StateSpec
from kvengine._spec.weights import Role, Transform


@fused
def _weighed(xp: Any, window: Array, taps: Array) -> Array:
    total = np.add.reduce if xp is np else xp.sum  # NumPy's sum is a slow wrapper, but CuPy fuses no other
    return total(window * taps, axis=1)


@fused
def _decayed(xp: Any, state: Array, decay: Array, x: Array, b: Array) -> Array:
    return state * decay + x * b


def _conv_step(xp: Any, past: Array, x: Array, taps: Array) -> tuple[Array, Array]:
    window = xp.concatenate((past, x[:, None]), axis=1)  # (sequences, taps, channels)
    return window[:, 1:], _weighed(xp, window, taps.T)


def _ssm_step(xp: Any, state: Array, x: Array, decay: Array, b: Array, c: Array) -> tuple[Array, Array]:
    state = _decayed(xp, state, decay, x, b)
    return state, xp.matmul(state, c)


CONV = Recurrence("conv", _conv_step)
SSM = Recurrence("ssm", _ssm_step)
LOG_RATE = Transform(lambda rate: np.log(-rate), lambda log: -np.exp(log))
"""For a rate of decay, which Hugging Face stores as a logarithm."""


class CausalConv(Block):
    """Each channel mixes its own last `n_taps` inputs."""

    def __init__(self, at: Name, n_channels: int, n_taps: int, *, bias: bool = True) -> None:
        self.taps = at.weight.declare((n_channels, n_taps), Role.PROJECTION, transform=Transform(lambda w: w[:, None]))
        self.bias = at.bias.declare((n_channels,), Role.BIAS) if bias else None
        self.state = StateSpec(at.layer, "conv", (n_taps - 1, n_channels))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        taps = g.weight(self.taps.name)
        if len(taps.shape) > 2:  # some files keep an axis of length one
            taps = taps.reshape(taps.shape[0], taps.shape[-1])
        x = g.recur(self.state.layer, self.state.name, CONV, x, weights=[taps])
        return x + g.weight(self.bias.name) if self.bias else x


@dataclass(frozen=True)
class StateSpaceParams(HParams):
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="mamba_d_conv", low=2, draws=(2, 3))
    d_state: int = hparam(16, gguf="ssm.state_size", hf="mamba_d_state")

    @property
    def d_inner(self) -> int:
        return 2 * self.n_embd  # in most architectures, llama.cpp supports no other expansion
