"""The mixer of Mamba-2, and its hyperparameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvengine._blocks.attention import OUTPUT_GAIN
from kvengine._blocks.basic import Linear
from kvengine._blocks.block import Block, Name
from kvengine._blocks.state_space import LOG_RATE, SSM, CausalConv, StateSpaceParams
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Codec, hparam
from kvengine._spec.memory import StateSpec
from kvengine._spec.weights import Role, Transform


class Mamba2Mixer(Block):
    def __init__(
        self,
        at: Name,
        n_embd: int,
        *,
        d_inner: int,
        d_state: int,
        d_conv: int,
        n_head: int,
        n_group: int,
        eps: float,
        normed: bool = True,
    ) -> None:
        flat = Transform(np.ravel)
        log_rate = Transform(lambda a: LOG_RATE.to_hf(a).ravel(), LOG_RATE.from_hf)
        self.widths = (d_inner, n_group * d_state, n_group * d_state)
        self.project = Linear(at("ssm_in", "in_proj"), n_embd, d_inner + sum(self.widths) + n_head)
        self.conv = CausalConv(at("ssm_conv1d", "conv1d"), sum(self.widths), d_conv)
        self.dt_bias = at("ssm_dt.bias", "dt_bias").declare((n_head,), Role.BIAS)
        self.rate = at("ssm_a", "A_log").declare((n_head, 1), Role.DECAY, transform=log_rate)
        self.skip = at("ssm_d", "D").declare((n_head, 1), Role.NORM, transform=flat)
        grouped = (n_group, d_inner // n_group)
        self.norm = at("ssm_norm", "norm").weight.declare(grouped, Role.NORM, transform=flat) if normed else None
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
        y = (y.reshape(-1, n_head, width) + x * g.weight(self.skip.name)) * g.silu(z.reshape(-1, n_head, width))
        if self.norm:
            y = g.rms_norm(y.reshape(-1, groups, d_inner // groups), g.weight(self.norm.name), self.eps)
        return self.out(g, y.reshape(-1, d_inner))


@dataclass(frozen=True)
class Mamba2Params(StateSpaceParams):
    n_group: int = hparam(1, gguf="ssm.group_count", hf="mamba_n_groups", draws=(2,))
    n_ssm_head: int = hparam(8, gguf="ssm.time_step_rank", hf="mamba_n_heads")

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        # Now and then the reading of a state nearly cancels, and a norm with the usual epsilon magnifies its rounding.
        return super().following(values, given) | {"eps": 0.25}

    def check(self) -> None:
        super().check()
        self.require_multiple("d_inner", "n_ssm_head")
        self.require_multiple("n_ssm_head", "n_group")

    def mamba2(self, at: Name, *, normed: bool = True) -> Block:
        sizes = {"d_inner": self.d_inner, "d_state": self.d_state, "d_conv": self.d_conv, "n_group": self.n_group}
        return Mamba2Mixer(at, self.n_embd, n_head=self.n_ssm_head, eps=self.eps, normed=normed, **sizes)


@dataclass(frozen=True)
class WideMamba2Params(Mamba2Params):
    """For mixers whose width does not follow from the model's."""

    ssm_head_dim: int = hparam(
        16,
        gguf=Codec(
            lambda file: file.values["ssm.inner_size"] // file.values["ssm.time_step_rank"],
            lambda hp: {"ssm.inner_size": hp.d_inner},
        ),
        hf="mamba_head_dim",
    )

    @property
    def d_inner(self) -> int:
        return self.n_ssm_head * self.ssm_head_dim


NO_STEP_LIMIT = {"time_step_limit": [0.0, 1e30]}
"""A key for config.json: mlx-lm clamps Mamba-2's time step unless it is told not to."""
