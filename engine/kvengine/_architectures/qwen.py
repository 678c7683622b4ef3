"""Qwen 2, with biased projections; Qwen 3, with a norm on each head; with experts; and with images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvengine.ext import (
    AxesParams,
    Block,
    Chain,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    GatedMLP,
    Name,
    Residual,
    RMSNorm,
    RopeParams,
    SelfAttention,
    hparam,
    register,
)


@dataclass(frozen=True)
class QwenParams(RopeParams):
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")


@dataclass(frozen=True)
class Qwen2Params(QwenParams):
    heads_fill_width = True


@dataclass(frozen=True)
class Qwen3MoeParams(QwenParams, ExpertParams):
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="moe_intermediate_size")


@dataclass(frozen=True)
class Qwen3VLParams(QwenParams, AxesParams):
    pass


P = TypeVar("P", bound=QwenParams)


class _Qwen(Decoder[P]):
    def layer(self, hp: P, at: Name) -> Block:
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), self.attention(hp, at(hf="self_attn"))),
            Residual(self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self.feed_forward(hp, at(hf="mlp"))),
        )

    def attention(self, hp: P, at: Name) -> Block:
        return SelfAttention(at, hp, rope=hp.rope(), head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps))

    def feed_forward(self, hp: P, at: Name) -> Block:
        return GatedMLP(at, hp.n_embd, hp.n_ff)

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"hidden_act": "silu", "use_sliding_window": False}

    def courtesy_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"max_window_layers": hp.n_layer}


@register
class Qwen2(_Qwen[Qwen2Params]):
    name = "qwen2"
    hf_type = "qwen2"
    hf_class = "Qwen2ForCausalLM"
    hparams = Qwen2Params

    def attention(self, hp: Qwen2Params, at: Name) -> Block:
        return SelfAttention(at, hp, rope=hp.rope(), bias=True)


@register
class Qwen3(_Qwen[QwenParams]):
    name = "qwen3"
    hf_type = "qwen3"
    hf_class = "Qwen3ForCausalLM"
    hparams = QwenParams


@register
class Qwen3VL(_Qwen[Qwen3VLParams]):
    """The text model, which takes the vision tower's embeddings."""

    name = "qwen3vl"
    hf_type = "qwen3_vl_text"
    hf_class = "Qwen3VLTextModel"
    hparams = Qwen3VLParams


@register
class Qwen3Moe(_Qwen[Qwen3MoeParams]):
    name = "qwen3moe"
    hf_type = "qwen3_moe"
    hf_class = "Qwen3MoeForCausalLM"
    hparams = Qwen3MoeParams

    def feed_forward(self, hp: Qwen3MoeParams, at: Name) -> Block:
        return Experts(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used)

    def implied_keys(self, hp: Qwen3MoeParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {
            **super().implied_keys(hp, format),
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
