"""Kimi Linear: a delta rule that forgets channel by channel, and latent attention without positions in a few layers."""

from collections.abc import Mapping
from typing import Any

from kvengine.ext import (
    BalancedExperts,
    Block,
    Chain,
    Decoder,
    Format,
    GatedMLP,
    LatentAttention,
    Name,
    Residual,
    Scale,
    Sum,
    register,
)

from .delta_attention import DeltaAttention
from .params import KimiLinearParams

_EXPERTS = ("gate.weight", "experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight")


@register
class KimiLinear(Decoder[KimiLinearParams]):
    name = "kimi-linear"
    hf_type = "kimi_linear"
    hf_class = "KimiLinearForCausalLM"
    hparams = KimiLinearParams

    def layer(self, hp: KimiLinearParams, at: Name) -> Block:
        inside = at(hf="self_attn")
        mixer = (
            LatentAttention(inside, hp, rope=None) if at.layer in hp.attention_layers else DeltaAttention(inside, hp)
        )
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), mixer),
            Residual(self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self._feed_forward(hp, at)),
        )

    def _feed_forward(self, hp: KimiLinearParams, at: Name) -> Block:
        if at.layer < hp.n_layer_dense:
            return GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff)
        at = at(hf="block_sparse_moe")
        routed = BalancedExperts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used, hf=_EXPERTS)
        shared = GatedMLP(at(hf="shared_experts"), hp.n_embd, hp.n_ff_expert * hp.n_expert_shared, suffix="_shexp")
        return Sum(Chain(routed, Scale(hp.expert_scale)), shared)

    def implied_keys(self, hp: KimiLinearParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {**hp.gguf_widths(), "expert_gating_func": 2}
        return {
            "hidden_act": "silu",
            "linear_attn_config.num_heads": hp.n_head,
            "mla_use_nope": True,
            "moe_renormalize": True,
            "moe_router_activation_func": "sigmoid",
            "num_expert_group": 1,
            "topk_group": 1,
        }

    def courtesy_keys(self, hp: KimiLinearParams, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"pad_token_id": None, "head_dim": hp.head_dim, "rope_theta": 10000.0}
