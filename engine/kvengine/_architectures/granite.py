"""Granite 4 hybrid: Mamba-2 layers with attention in a few, and experts beside a shared feed-forward block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Block,
    Chain,
    Codec,
    Decoder,
    Experts,
    Format,
    GatedMLP,
    Mamba2Mixer,
    ModelError,
    Name,
    Residual,
    RopeParams,
    Scale,
    SelfAttention,
    Sum,
    hparam,
    register,
)

_KV_HEADS = "attention.head_count_kv"  # a list by layer, with 0 for the Mamba layers
_FUSED = ("input_linear", "input_linear", "output_linear")


@dataclass(frozen=True)
class GraniteHybridParams(RopeParams):
    n_layer: int = hparam(3, gguf="block_count", hf="num_hidden_layers", high=1024)
    n_head_kv: int = hparam(
        2, gguf=Codec(lambda file: max(file.values[_KV_HEADS])), hf="num_key_value_heads", draws=(1,)
    )
    attention_layers: tuple[int, ...] = hparam(
        (1,),
        gguf=Codec(
            lambda file: [i for i, n in enumerate(file.values[_KV_HEADS]) if n],
            lambda hp: {_KV_HEADS: [hp.n_head_kv * (i in hp.attention_layers) for i in range(hp.n_layer)]},
        ),
        hf=Codec(
            lambda file: [
                i for i, kind in enumerate(file.values["layer_types"]) if kind in ("attention", "full_attention")
            ],
            lambda hp: {
                "layer_types": ["attention" if i in hp.attention_layers else "mamba" for i in range(hp.n_layer)]
            },
        ),
        low=0,
        draws=((0, 2),),
    )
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
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="mamba_d_conv", low=2, draws=(2,))
    d_state: int = hparam(16, gguf="ssm.state_size", hf="mamba_d_state")
    n_group: int = hparam(1, gguf="ssm.group_count", hf="mamba_n_groups")
    n_ssm_head: int = hparam(8, gguf="ssm.time_step_rank", hf="mamba_n_heads")
    n_expert: int = hparam(2, gguf="expert_count", hf="num_local_experts", absent=0, low=0)
    n_expert_used: int = hparam(2, gguf="expert_used_count", hf="num_experts_per_tok", absent=0, low=0)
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

    @property
    def d_inner(self) -> int:
        return 2 * self.n_embd

    def check(self) -> None:
        super().check()
        self.require_multiple("d_inner", "n_ssm_head")
        self.require_multiple("n_ssm_head", "n_group")
        if not self.attention_layers or max(self.attention_layers) >= self.n_layer:
            raise ModelError(f"attention_layers must name layers below n_layer ({self.n_layer})")
        if self.n_expert and not 1 <= self.n_expert_used <= self.n_expert:
            raise ModelError(f"n_expert_used ({self.n_expert_used}) must be from 1 to n_expert ({self.n_expert})")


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
        sizes = {"d_inner": hp.d_inner, "d_state": hp.d_state, "d_conv": hp.d_conv, "n_group": hp.n_group}
        return Mamba2Mixer(at(hf="mamba"), hp.n_embd, n_head=hp.n_ssm_head, eps=hp.eps, **sizes)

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
        return {"mamba_expand": 2, "mamba_d_head": hp.d_inner // hp.n_ssm_head, "hidden_act": "silu"}
