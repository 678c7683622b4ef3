"""Llama: full attention with rotary positions in every layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Block,
    Chain,
    Decoder,
    Format,
    GatedMLP,
    LlamaRopeParams,
    Name,
    Residual,
    SelfAttention,
    hparam,
    register,
)


@dataclass(frozen=True)
class LlamaParams(LlamaRopeParams):
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")


@register
class Llama(Decoder[LlamaParams]):
    name = "llama"
    hf_type = "llama"
    hf_class = "LlamaForCausalLM"
    hparams = LlamaParams

    def layer(self, hp: LlamaParams, at: Name) -> Block:
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                SelfAttention(at(hf="self_attn"), hp, rope=hp.rope(interleaved=True), repaired=True),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "post_attention_layernorm")),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff),
            ),
        )

    def implied_keys(self, hp: LlamaParams, format: Format) -> Mapping[str, Any]:
        return {"rope.dimension_count": hp.head_dim} if format == "gguf" else {"hidden_act": "silu"}
