"""Kimi Delta Attention: the gated delta rule, with a rate of forgetting for each channel of a key."""

from dataclasses import replace

from kvengine.ext import (
    DELTA,
    LOG_RATE,
    OUTPUT_GAIN,
    Apply,
    Block,
    CausalConv,
    Chain,
    Graph,
    Linear,
    Name,
    RMSNorm,
    Role,
    StateSpec,
    Tensor,
    Transform,
)

from .params import KimiLinearParams

_VALUE_GAIN = 1 / 32
"""Small values keep a reading under the norm's epsilon, which then cannot magnify one that nearly cancels."""


def _convolved(at: Name, hp: KimiLinearParams, name: str) -> Block:
    width = hp.n_head * hp.d_state
    conv = CausalConv(at(f"ssm_conv1d_{name}", f"{name}_conv1d"), width, hp.d_conv, bias=False)
    conv.taps = replace(conv.taps, shape=(width, 1, hp.d_conv), transform=Transform())
    conv.state = replace(conv.state, name=f"conv_{name}")
    project = Linear(at(f"attn_{name}", f"{name}_proj"), hp.n_embd, width, gain=_VALUE_GAIN if name == "v" else 1.0)
    return Chain(project, conv, Apply(Graph.silu))


def _low_rank(at: Name, hp: KimiLinearParams, name: str) -> Block:
    return Chain(
        Linear(at(f"ssm_{name}_a", f"{name}_a_proj"), hp.n_embd, hp.d_state),
        Linear(at(f"ssm_{name}_b", f"{name}_b_proj"), hp.d_state, hp.n_head * hp.d_state),
    )


class DeltaAttention(Block):
    def __init__(self, at: Name, hp: KimiLinearParams) -> None:
        n_head, d = hp.n_head, hp.d_state
        self.qkv = [_convolved(at, hp, name) for name in "qkv"]
        self.dt, self.gate = _low_rank(at, hp, "f"), _low_rank(at, hp, "g")
        self.beta = Linear(at("ssm_beta", "b_proj"), hp.n_embd, n_head)
        self.dt_bias = at("ssm_dt.bias", "dt_bias").declare((n_head * d,), Role.BIAS)
        self.rate = at("ssm_a", "A_log").declare(
            (n_head, 1), Role.DECAY, transform=LOG_RATE, hf_shape=(1, 1, n_head, 1)
        )
        self.norm = RMSNorm(at("ssm_norm", "o_norm"), d, hp.eps)
        self.out = Linear(at("attn_output", "o_proj"), n_head * d, hp.n_embd, gain=OUTPUT_GAIN)
        self.state = StateSpec(at.layer, "delta", (n_head, 1, d, d))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_head, _, d, _ = self.state.shape
        q, k, v = (block(g, x).reshape(-1, n_head, 1, 1, d) for block in self.qkv)
        q, k = g.unit_length(q, 1e-6) * d**-0.5, g.unit_length(k, 1e-6)
        dt = g.softplus(self.dt(g, x) + g.weight(self.dt_bias.name)).reshape(-1, n_head, d)
        decay = g.exp(dt * g.weight(self.rate.name)).reshape(-1, n_head, 1, d, 1)
        beta = g.sigmoid(self.beta(g, x)).reshape(-1, n_head, 1, 1, 1)
        y = self.norm(g, g.recur(self.state.layer, "delta", DELTA, v, q, k, decay, beta))
        return self.out(g, y.reshape(-1, n_head * d) * g.sigmoid(self.gate(g, x)))
