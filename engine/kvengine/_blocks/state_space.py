"""Recurrent mixers of the Mamba family."""

from typing import Any

import numpy as np

from kvengine._backends.base import Array
from kvengine._blocks.attention import OUTPUT_GAIN
from kvengine._blocks.basic import Linear
from kvengine._blocks.block import Block, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.ops import Recurrence
from kvengine._spec.memory import StateSpec
from kvengine._spec.weights import Role, Transform


def _conv_step(xp: Any, past: Array, x: Array, taps: Array) -> tuple[Array, Array]:
    window = xp.concatenate((past, x[:, None]), axis=1)  # (sequences, taps, channels)
    return window[:, 1:], (window * taps.T).sum(axis=1)


def _ssm_step(xp: Any, state: Array, x: Array, decay: Array, b: Array, c: Array) -> tuple[Array, Array]:
    state = state * decay + x * b
    return state, xp.matmul(state, c)


CONV = Recurrence("conv", _conv_step)
SSM = Recurrence("ssm", _ssm_step)


class CausalConv(Block):
    """Each channel mixes its own last `n_taps` inputs."""

    def __init__(self, at: Name, n_channels: int, n_taps: int, *, bias: bool = True) -> None:
        self.taps = at.weight.declare((n_channels, n_taps), Role.PROJECTION, transform=Transform(lambda w: w[:, None]))
        self.bias = at.bias.declare((n_channels,), Role.BIAS) if bias else None
        self.state = StateSpec(at.layer, "conv", (n_taps - 1, n_channels))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = g.recur(self.state.layer, "conv", CONV, x, weights=[g.weight(self.taps.name)])
        return x + g.weight(self.bias.name) if self.bias else x


class Mamba2Mixer(Block):
    def __init__(
        self, at: Name, n_embd: int, *, d_inner: int, d_state: int, d_conv: int, n_head: int, n_group: int, eps: float
    ) -> None:
        flat = Transform(np.ravel)
        log_rate = Transform(lambda a: np.log(-a).ravel(), lambda a_log: -np.exp(a_log))
        self.widths = (d_inner, n_group * d_state, n_group * d_state)
        self.project = Linear(at("ssm_in", "in_proj"), n_embd, d_inner + sum(self.widths) + n_head)
        self.conv = CausalConv(at("ssm_conv1d", "conv1d"), sum(self.widths), d_conv)
        self.dt_bias = at("ssm_dt.bias", "dt_bias").declare((n_head,), Role.BIAS)
        self.rate = at("ssm_a", "A_log").declare((n_head, 1), Role.DECAY, transform=log_rate)
        self.skip = at("ssm_d", "D").declare((n_head, 1), Role.NORM, transform=flat)
        self.norm = at("ssm_norm", "norm").weight.declare((n_group, d_inner // n_group), Role.NORM, transform=flat)
        self.out = Linear(at("ssm_out", "out_proj"), d_inner, n_embd, gain=OUTPUT_GAIN)
        self.state = StateSpec(at.layer, "ssm", (n_group, n_head // n_group, d_inner // n_head, d_state))
        self.eps = eps

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        groups, heads, width, d_state = self.state.shape  # heads in a group, channels in a head
        d_inner, n_head = self.widths[0], groups * heads
        z, xbc, dt = g.split(self.project(g, x), d_inner, sum(self.widths), n_head)
        x, b, c = g.split(g.silu(self.conv(g, xbc)), *self.widths)
        x = x.reshape(-1, n_head, width)
        dt = g.softplus(dt + g.weight(self.dt_bias.name)).reshape(-1, n_head, 1)
        y = g.recur(
            self.state.layer,
            "ssm",
            SSM,
            (x * dt).reshape(-1, groups, heads, width, 1),
            g.exp(dt * g.weight(self.rate.name)).reshape(-1, groups, heads, 1, 1),
            b.reshape(-1, groups, 1, 1, d_state),
            c.reshape(-1, groups, 1, d_state, 1),
        )
        y = (y.reshape(-1, n_head, width) + x * g.weight(self.skip.name)).reshape(-1, d_inner) * g.silu(z)
        y = g.rms_norm(y.reshape(-1, groups, d_inner // groups), g.weight(self.norm.name), self.eps)
        return self.out(g, y.reshape(-1, d_inner))
