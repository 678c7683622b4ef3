"""DeepSeek-V2: latent attention. All heads share one cached vector, both key and value but for its rotated tail."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvengine.ext import (
    OUTPUT_GAIN,
    TRANSPOSED,
    AttentionSpec,
    Block,
    Chain,
    Decoder,
    Experts,
    Format,
    GatedMLP,
    Graph,
    Linear,
    Name,
    Residual,
    RMSNorm,
    Role,
    Scale,
    Sum,
    Tensor,
    register,
)

from .params import DeepSeek2Params


class _LatentAttention(Block):
    """The projections from the latent vector to each head's key and value are applied to the query and the output."""

    def __init__(self, at: Name, hp: DeepSeek2Params) -> None:
        rank, n_head, q_width = hp.kv_rank, hp.n_head, hp.unrotated_dim + hp.head_dim
        self.hp = hp
        self.q: Block = Linear(at("attn_q", "q_proj"), hp.n_embd, n_head * q_width)
        if hp.q_rank:
            self.q = Chain(
                Linear(at("attn_q_a", "q_a_proj"), hp.n_embd, hp.q_rank),
                RMSNorm(at("attn_q_a_norm", "q_a_layernorm"), hp.q_rank, hp.eps),
                Linear(at("attn_q_b", "q_b_proj"), hp.q_rank, n_head * q_width),
            )
        self.compress = Linear(at("attn_kv_a_mqa", "kv_a_proj_with_mqa"), hp.n_embd, rank + hp.head_dim)
        self.norm = RMSNorm(at("attn_kv_a_norm", "kv_a_layernorm"), rank, hp.eps)
        joined: dict[str, Any] = {"hf_axis": 1, "hf_shape": (n_head * (hp.unrotated_dim + hp.value_dim), rank)}
        self.to_key = at("attn_k_b", "kv_b_proj").weight.declare(
            (n_head, rank, hp.unrotated_dim),
            Role.PROJECTION,
            transform=TRANSPOSED,
            gain=math.sqrt(hp.unrotated_dim / rank),
            **joined,
        )
        self.to_value = at("attn_v_b", "kv_b_proj").weight.declare(
            (n_head, hp.value_dim, rank), Role.PROJECTION, **joined
        )
        self.out = Linear(at("attn_output", "o_proj"), n_head * hp.value_dim, hp.n_embd, gain=OUTPUT_GAIN)
        # Here YaRN sharpens the whole score, and not only its rotated part.
        sharpening = 1 + 0.1 * hp.yarn_weight * math.log(hp.rope_factor) if hp.rope_scaling == "yarn" else 1.0
        rope = replace(hp.rope(interleaved=True), offset=rank, gain=1.0)
        self.spec = AttentionSpec(at.layer, 1, rank + hp.head_dim, rank, sharpening**2 / math.sqrt(q_width), rope)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        hp = self.hp
        q = self.q(g, x).reshape(-1, hp.n_head, hp.unrotated_dim + hp.head_dim)
        q, q_tail = g.split(q, hp.unrotated_dim, hp.head_dim)
        latent, k_tail = g.split(self.compress(g, x).reshape(-1, 1, self.spec.key_width), hp.kv_rank, hp.head_dim)
        latent = self.norm(g, latent)
        q = g.concat(g.linear_by_head(q, g.weight(self.to_key.name)), q_tail)
        heads = g.linear_by_head(
            g.attend(self.spec.layer, q, g.concat(latent, k_tail), latent), g.weight(self.to_value.name)
        )
        return self.out(g, heads.reshape(-1, hp.n_head * hp.value_dim))


@register
class DeepSeek2(Decoder[DeepSeek2Params]):
    name = "deepseek2"
    hf_type = "deepseek_v2"
    hf_class = "DeepseekV2ForCausalLM"
    hparams = DeepSeek2Params

    def layer(self, hp: DeepSeek2Params, at: Name) -> Block:
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), _LatentAttention(at(hf="self_attn"), hp)),
            Residual(self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self._feed_forward(hp, at(hf="mlp"))),
        )

    def _feed_forward(self, hp: DeepSeek2Params, at: Name) -> Block:
        if at.layer < hp.n_layer_dense:
            return GatedMLP(at, hp.n_embd, hp.n_ff)
        routed = Experts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used, gating="best of the softmax")
        shared = GatedMLP(at(hf="shared_experts"), hp.n_embd, hp.n_ff_expert * hp.n_expert_shared, suffix="_shexp")
        return Sum(Chain(routed, Scale(hp.expert_scale)), shared)

    def implied_keys(self, hp: DeepSeek2Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            widths = {"attention.key_length": hp.kv_rank + hp.head_dim, "attention.value_length": hp.kv_rank}
            return {**widths, "expert_weights_norm": False, "expert_gating_func": 1}
        groups = ("rope_parameters", "rope_scaling") if hp.rope_scaling == "yarn" else ()
        routing = {"topk_method": "greedy", "norm_topk_prob": False}
        return {"hidden_act": "silu", **routing, **{f"{group}.mscale": hp.yarn_weight for group in groups}}
