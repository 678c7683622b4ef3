"""Qwen3-Next: layers with a gated delta rule, and gated, partly rotated attention after every few."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvengine.ext import (
    LOG_RATE,
    OUTPUT_GAIN,
    Array,
    Block,
    CausalConv,
    Chain,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    GatedMLP,
    Graph,
    HostArray,
    HParams,
    Linear,
    Name,
    PartialRopeParams,
    Recurrence,
    Residual,
    RMSNorm,
    Role,
    SelfAttention,
    StateSpec,
    Sum,
    Tensor,
    Transform,
    amend,
    hparam,
    period_under,
    register,
)


@dataclass(frozen=True)
class Qwen3NextParams(PartialRopeParams, ExpertParams):
    n_layer: int = amend(HParams, "n_layer", 3)
    eps: float = amend(HParams, "eps", 1e-3)  # so that a norm cannot magnify a reading that nearly cancels
    attention_period: int = hparam(
        2,
        gguf="full_attention_interval",
        hf=period_under("full_attention_interval", "attention_period"),
        absent=4,
        draws=(3,),
    )
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="linear_conv_kernel_dim", low=2, draws=(2, 3))
    d_state: int = hparam(32, gguf="ssm.state_size", hf="linear_key_head_dim")
    n_key_head: int = hparam(2, gguf="ssm.group_count", hf="linear_num_key_heads", draws=(1, 4))
    n_value_head: int = hparam(4, gguf="ssm.time_step_rank", hf="linear_num_value_heads")
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="moe_intermediate_size")
    n_ff_shared: int = hparam(32, gguf="expert_shared_feed_forward_length", hf="shared_expert_intermediate_size")

    def check(self) -> None:
        super().check()
        self.require_multiple("n_value_head", "n_key_head")

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_period == 0


def _delta_step(xp: Any, state: Array, v: Array, q: Array, k: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
    """The state is (sequences, key heads, value heads of each, keys, values); `v`, `q` and `k` are rows."""
    state = state * decay
    state += k.transpose(0, 1, 2, 4, 3) * ((v - xp.matmul(k, state)) * beta)
    return state, xp.matmul(q, state)


DELTA = Recurrence("delta", _delta_step)


def _by_key_head(n_key_head: int, *widths: int) -> Transform:
    """GGUF has these runs of rows one after another. Hugging Face has each key head's share of all of them together."""

    def to_hf(rows: HostArray) -> HostArray:
        runs = np.split(rows, np.cumsum(widths[:-1], dtype=int))
        return np.concatenate([run.reshape(n_key_head, -1, rows.shape[-1]) for run in runs], axis=1)

    def from_hf(heads: HostArray) -> HostArray:
        runs = np.split(heads, np.cumsum(widths[:-1], dtype=int) // n_key_head, axis=1)
        return np.concatenate([run.reshape(-1, heads.shape[-1]) for run in runs])

    return Transform(to_hf, from_hf)


class _DeltaNet(Block):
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


class _GatedAttention(SelfAttention):
    """The query projection gives each head a gate as well."""

    def __init__(self, at: Name, hp: Qwen3NextParams) -> None:
        super().__init__(at, hp, rope=hp.rope(), head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, centred=True))
        self.projections[0] = Linear(at("attn_q", "q_proj"), hp.n_embd, 2 * hp.n_head * hp.head_dim)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_head, n_head_kv, d = *self.counts[:2], self.spec.key_width
        q, k, v = (project(g, x) for project in self.projections)
        q, gate = g.split(q.reshape(-1, n_head, 2 * d), d, d)
        k, v = k.reshape(-1, n_head_kv, d), v.reshape(-1, n_head_kv, d)
        return self.output(g, self.attended(g, self.q_norm(g, q), self.k_norm(g, k), v) * g.sigmoid(gate))


class _SharedExpert(GatedMLP):
    def __init__(self, at: Name, hp: Qwen3NextParams) -> None:
        super().__init__(at(hf="shared_expert"), hp.n_embd, hp.n_ff_shared, suffix="_shexp")
        self.share = at("ffn_gate_inp_shexp", "shared_expert_gate").weight.declare(
            (hp.n_embd,), Role.PROJECTION, hf_shape=(1, hp.n_embd)
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return super().__call__(g, x) * g.sigmoid(g.sum(x * g.weight(self.share.name)))


@register
class Qwen3Next(Decoder[Qwen3NextParams]):
    name = "qwen3next"
    hf_type = "qwen3_next"
    hf_class = "Qwen3NextForCausalLM"
    hparams = Qwen3NextParams

    def layer(self, hp: Qwen3NextParams, at: Name) -> Block:
        mixer = _GatedAttention(at(hf="self_attn"), hp) if hp.attends(at.layer) else _DeltaNet(at(hf="linear_attn"), hp)
        routed = Experts(at(hf="mlp"), hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used)
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), mixer),
            Residual(
                self.norm(hp, at("post_attention_norm", "post_attention_layernorm")),
                Sum(routed, _SharedExpert(at(hf="mlp"), hp)),
            ),
        )

    def norm(self, hp: Qwen3NextParams, at: Name) -> Block:
        return RMSNorm(at, hp.n_embd, hp.eps, centred=True)

    def implied_keys(self, hp: Qwen3NextParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"ssm.inner_size": hp.n_value_head * hp.d_state}
        return {
            "layer_types": ["full_attention" if hp.attends(i) else "linear_attention" for i in range(hp.n_layer)],
            "linear_value_head_dim": hp.d_state,
            "hidden_act": "silu",
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }

    def courtesy_keys(self, hp: Qwen3NextParams, format: Format) -> Mapping[str, Any]:
        return {"feed_forward_length" if format == "gguf" else "intermediate_size": hp.n_ff_shared}
