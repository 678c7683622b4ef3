"""Granite 4 hybrid: Mamba-2 layers with attention in a few, and experts beside a shared feed-forward block."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    NO_STEP_LIMIT,
    Block,
    Chain,
    Codec,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    GatedMLP,
    HybridParams,
    Mamba2Params,
    Name,
    Residual,
    RopeParams,
    Scale,
    SelfAttention,
    Sum,
    amend,
    hparam,
    register,
)

_FUSED = ("input_linear", "input_linear", "output_linear")


@dataclass(frozen=True)
class GraniteHybridParams(HybridParams, RopeParams, Mamba2Params, ExpertParams):
    use_rope: bool = hparam(
        True,
        gguf=Codec(
            lambda file: file.values.get("rope.scaling.finetuned", True),
            lambda hp: {"rope.scaling.finetuned": hp.use_rope},
        ),
        hf=Codec(
            lambda file: file.values.get("position_embedding_type") == "rope",
            lambda hp: {"position_embedding_type": "rope" if hp.use_rope else "nope"},
        ),
        draws=(False,),
    )
    n_group: int = amend(Mamba2Params, "n_group", draws=())
    n_expert: int = amend(ExpertParams, "n_expert", hf="num_local_experts", absent=0, low=0)
    n_expert_used: int = amend(ExpertParams, "n_expert_used", absent=0, low=0)
    n_ff: int = hparam(32, gguf="feed_forward_length", hf="intermediate_size")
    n_ff_shared: int = hparam(
        32, gguf="expert_shared_feed_forward_length", hf="shared_intermediate_size", absent=lambda hp: hp["n_ff"]
    )
    embedding_scale: float = hparam(2.0, gguf="embedding_scale", hf="embedding_multiplier", absent=1.0)
    attention_scale: float = hparam(
        0.2, gguf="attention.scale", hf="attention_multiplier", absent=lambda hp: hp["head_dim"] ** -0.5
    )
    residual_scale: float = hparam(0.75, gguf="residual_scale", hf="residual_multiplier", absent=1.0)
    logit_divisor: float = hparam(2.0, gguf="logit_scale", hf="logits_scaling", absent=1.0)

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        dense = {} if values["n_expert"] else {"n_expert_used": 0, "n_ff_shared": values["n_ff"]}
        return super().following(values, given) | dense


@register
class GraniteHybrid(Decoder[GraniteHybridParams]):
    name = "granitehybrid"
    hf_type = "granitemoehybrid"
    hf_class = "GraniteMoeHybridForCausalLM"
    hparams = GraniteHybridParams

    def layer(self, hp: GraniteHybridParams, at: Name) -> Block:
        damping = Scale(hp.residual_scale)
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), self._mixer(hp, at), damping),
            Residual(self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self._feed_forward(hp, at), damping),
        )

    def _mixer(self, hp: GraniteHybridParams, at: Name) -> Block:
        if at.layer in hp.attention_layers:
            rope = hp.rope(interleaved=True) if hp.use_rope else None
            return SelfAttention(at(hf="self_attn"), hp, rope=rope, scale=hp.attention_scale, repaired=True)
        return hp.mamba2(at(hf="mamba"))

    def _feed_forward(self, hp: GraniteHybridParams, at: Name) -> Block:
        shared = GatedMLP(
            at(hf="shared_mlp"), hp.n_embd, hp.n_ff_shared, hf=_FUSED, suffix="_shexp" if hp.n_expert else ""
        )
        if not hp.n_expert:
            return shared
        names = ("router.layer.weight", "input_linear.weight", "input_linear.weight", "output_linear.weight")
        return Sum(
            Experts(at(hf="block_sparse_moe"), hp.n_embd, hp.n_ff, hp.n_expert, hp.n_expert_used, hf=names), shared
        )

    def embedding_scale(self, hp: GraniteHybridParams) -> float:
        return hp.embedding_scale

    def after_logits(self, hp: GraniteHybridParams) -> Block:
        return Scale(1 / hp.logit_divisor)

    def implied_keys(self, hp: GraniteHybridParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"ssm.inner_size": hp.d_inner, "rope.dimension_count": hp.head_dim}
        biases = {"attention_bias": False, "mamba_proj_bias": False, "mamba_conv_bias": True}
        return {"mamba_expand": 2, "mamba_d_head": hp.d_inner // hp.n_ssm_head, "hidden_act": "silu", **biases}

    def courtesy_keys(self, hp: GraniteHybridParams, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else NO_STEP_LIMIT
