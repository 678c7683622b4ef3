"""A recurrent mixer with a matrix a head, which the gated delta rule updates."""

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

from .params import Qwen3NextParams


def _by_key_head(n_key_head: int, *widths: int) -> Transform:
    """GGUF has these runs of rows one after another. Hugging Face has each key head's share of all of them together."""

    def to_hf(rows: HostArray) -> HostArray:
        runs = np.split(rows, np.cumsum(widths[:-1], dtype=int))
        return np.concatenate([run.reshape(n_key_head, -1, rows.shape[-1]) for run in runs], axis=1)

    def from_hf(heads: HostArray) -> HostArray:
        runs = np.split(heads, np.cumsum(widths[:-1], dtype=int) // n_key_head, axis=1)
        return np.concatenate([run.reshape(-1, heads.shape[-1]) for run in runs])

    return Transform(to_hf, from_hf)


class DeltaNet(Block):
    def __init__(self, at: Name, hp: Qwen3NextParams) -> None:
        d, n_keys, n_values = hp.d_state, hp.n_key_head, hp.n_value_head
        self.widths = (n_keys * d, n_keys * d, n_values * d)
        self.qkv, self.gate = (
            at(name, "in_proj_qkvz").weight.declare(
                (sum(widths), hp.n_embd),
                Role.PROJECTION,
                transform=_by_key_head(n_keys, *widths),
                hf_axis=1,
                hf_shape=(2 * (n_keys + n_values) * d, hp.n_embd),
            )
            for name, widths in (("attn_qkv", self.widths), ("attn_gate", self.widths[2:]))
        )
        self.rates = Linear(at("ssm_ba", "in_proj_ba"), hp.n_embd, 2 * n_values)
        self.conv = CausalConv(at("ssm_conv1d", "conv1d"), sum(self.widths), hp.d_conv, bias=False)
        self.dt_bias = at("ssm_dt.bias", "dt_bias").declare((n_values,), Role.BIAS)
        self.rate = at("ssm_a", "A_log").declare((n_values,), Role.DECAY, transform=LOG_RATE)
        self.norm = RMSNorm(at("ssm_norm", "norm"), d, hp.eps)
        self.out = Linear(at("ssm_out", "out_proj"), n_values * d, hp.n_embd, gain=OUTPUT_GAIN)
        self.state = StateSpec(at.layer, "delta", (n_keys, n_values // n_keys, d, d))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_keys, each, d, _ = self.state.shape
        q, k, v = g.split(g.silu(self.conv(g, g.linear(x, g.weight(self.qkv.name)))), *self.widths)
        q, k = (g.unit_length(part.reshape(-1, n_keys, 1, 1, d), 1e-6) for part in (q, k))
        beta, dt = g.split(self.rates(g, x).reshape(-1, n_keys, 2 * each), each, each)
        dt = g.softplus(dt.reshape(-1, n_keys * each) + g.weight(self.dt_bias.name))
        decay, beta = (
            part.reshape(-1, n_keys, each, 1, 1) for part in (g.exp(dt * g.weight(self.rate.name)), g.sigmoid(beta))
        )
        y = g.recur(self.state.layer, "delta", DELTA, v.reshape(-1, n_keys, each, 1, d), q * d**-0.5, k, decay, beta)
        y = self.norm(g, y).reshape(-1, self.widths[2])
        return self.out(g, y * g.silu(g.linear(x, g.weight(self.gate.name))))
