"""Qwen3.5's gated delta rule. Its projections are apart, and in GGUF the value heads take the key heads in turn."""

from dataclasses import replace

import numpy as np

from kvengine.ext import (
    DELTA,
    LOG_RATE,
    OUTPUT_GAIN,
    Block,
    CausalConv,
    Graph,
    HostArray,
    Linear,
    Name,
    RMSNorm,
    Role,
    StateSpec,
    Tensor,
    Transform,
)

from .params import Qwen35Params

_VALUE_GAIN = 1 / 32
"""Small values keep a reading under the norm's epsilon, which then cannot magnify one that nearly cancels."""


def _grouped(hp: Qwen35Params, *, after: int = 0, axis: int = 0, then: Transform = Transform()) -> Transform:  # noqa: B008
    """Hugging Face has the value heads of each key head together. They lie along `axis`, from `after` on."""

    def regrouped(array: HostArray, *groups: int) -> HostArray:
        heads = np.arange(after, array.shape[axis]).reshape(*groups, -1).swapaxes(0, 1)
        return array.take(np.concatenate((np.arange(after), heads.ravel())), axis)

    each = hp.n_value_head // hp.n_key_head
    return Transform(
        lambda array: then.to_hf(regrouped(array, each, hp.n_key_head)),
        lambda array: regrouped(then.from_hf(array), hp.n_key_head, each),
    )


class TiledDeltaNet(Block):
    def __init__(self, at: Name, hp: Qwen35Params) -> None:
        d, n_keys, n_values = hp.d_state, hp.n_key_head, hp.n_value_head
        self.widths = (n_keys * d, n_keys * d, n_values * d)
        heads, values = _grouped(hp), 2 * n_keys * d
        self.qkv = Linear(
            at("attn_qkv", "in_proj_qkv"), hp.n_embd, sum(self.widths), transform=_grouped(hp, after=values)
        )
        self.qkv.weight = replace(self.qkv.weight, gain=(1.0,) * values + (_VALUE_GAIN,) * self.widths[2])
        self.gate = Linear(at("attn_gate", "in_proj_z"), hp.n_embd, n_values * d, transform=heads)
        self.beta = Linear(at("ssm_beta", "in_proj_b"), hp.n_embd, n_values, transform=heads)
        self.dt = Linear(at("ssm_alpha", "in_proj_a"), hp.n_embd, n_values, transform=heads)
        self.conv = CausalConv(at("ssm_conv1d", "conv1d"), sum(self.widths), hp.d_conv, bias=False)
        self.conv.taps = replace(self.conv.taps, transform=_grouped(hp, after=values, then=self.conv.taps.transform))
        self.dt_bias = at("ssm_dt.bias", "dt_bias").declare((n_values,), Role.BIAS, transform=heads)
        self.rate = at("ssm_a", "A_log").declare((n_values,), Role.DECAY, transform=_grouped(hp, then=LOG_RATE))
        self.norm = RMSNorm(at("ssm_norm", "norm"), d, hp.eps)
        self.out = Linear(
            at("ssm_out", "out_proj"), n_values * d, hp.n_embd, gain=OUTPUT_GAIN, transform=_grouped(hp, axis=1)
        )
        self.state = StateSpec(at.layer, "delta", (n_values // n_keys, n_keys, d, d))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        each, n_keys, d, _ = self.state.shape
        q, k, v = g.split(g.silu(self.conv(g, self.qkv(g, x))), *self.widths)
        q, k = (g.unit_length(part.reshape(-1, 1, n_keys, 1, d), 1e-6) for part in (q, k))
        decay = g.exp(g.softplus(self.dt(g, x) + g.weight(self.dt_bias.name)) * g.weight(self.rate.name))
        decay, beta = (part.reshape(-1, each, n_keys, 1, 1) for part in (decay, g.sigmoid(self.beta(g, x))))
        y = g.recur(self.state.layer, "delta", DELTA, v.reshape(-1, each, n_keys, 1, d), q * d**-0.5, k, decay, beta)
        return self.out(g, self.norm(g, y).reshape(-1, self.widths[2]) * g.silu(self.gate(g, x)))
