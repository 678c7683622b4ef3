"""Latent attention and experts: DeepSeek-V2; and V3.2 and GLM-5, where an indexer chooses the tokens to attend to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from kvengine.ext import (
    BalancedExperts,
    Block,
    Chain,
    Decoder,
    Experts,
    Format,
    GatedMLP,
    LatentAttention,
    Name,
    Residual,
    Scale,
    Sum,
    register,
)

from .indexer import IndexedAttention
from .params import DeepSeek2Params, DeepSeek32Params, GlmDsaParams

P = TypeVar("P", bound=DeepSeek2Params)
S = TypeVar("S", bound=DeepSeek32Params)


class _DeepSeek(Decoder[P]):
    def layer(self, hp: P, at: Name) -> Block:
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), self.attention(hp, at(hf="self_attn"))),
            Residual(self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self.feed_forward(hp, at(hf="mlp"))),
        )

    def attention(self, hp: P, at: Name) -> Block:
        return LatentAttention(at, hp, rope=replace(hp.rope(interleaved=True), gain=1.0), sharpening=hp.sharpening)

    def feed_forward(self, hp: P, at: Name) -> Block:
        if at.layer < hp.n_layer_dense:
            return GatedMLP(at, hp.n_embd, hp.n_ff)
        shared = GatedMLP(at(hf="shared_experts"), hp.n_embd, hp.n_ff_expert * hp.n_expert_shared, suffix="_shexp")
        return Sum(Chain(self.experts(hp, at), Scale(hp.expert_scale)), shared)

    def experts(self, hp: P, at: Name) -> Block:
        return Experts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used, gating="best of the softmax")

    def routing(self, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"expert_weights_norm": False, "expert_gating_func": 1}
        return {"topk_method": "greedy", "norm_topk_prob": False}

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {**hp.gguf_widths(), **self.routing(format)}
        groups = ("rope_parameters", "rope_scaling") if hp.rope_scaling == "yarn" else ()
        return {"hidden_act": "silu", **self.routing(format), **{f"{group}.mscale": hp.yarn_weight for group in groups}}

    def courtesy_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"attention_bias": False, "n_group": 1, "topk_group": 1}


@register
class DeepSeek2(_DeepSeek[DeepSeek2Params]):
    name = "deepseek2"
    hf_type = "deepseek_v2"
    hf_class = "DeepseekV2ForCausalLM"
    hparams = DeepSeek2Params


class _Sparse(_DeepSeek[S]):
    def attention(self, hp: S, at: Name) -> Block:
        return IndexedAttention(at, hp)

    def experts(self, hp: S, at: Name) -> Block:
        return BalancedExperts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used)

    def routing(self, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"expert_weights_norm": True, "expert_gating_func": 2, "expert_group_count": 1}
        choice = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1}
        return {**choice, "norm_topk_prob": True, "moe_layer_freq": 1}


@register
class DeepSeek32(_Sparse[DeepSeek32Params]):
    name = "deepseek32"
    hf_type = "deepseek_v32"
    hf_class = "DeepseekV32ForCausalLM"
    hparams = DeepSeek32Params


@register
class GlmDsa(_Sparse[GlmDsaParams]):
    name = "glm-dsa"
    hf_type = "glm_moe_dsa"
    hf_class = "GlmMoeDsaForCausalLM"
    hparams = GlmDsaParams
