"""BLOOM: ALiBi. Keys carry no position; a score falls with the distance between two tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    MLP,
    Block,
    Chain,
    ClassicDecoder,
    ClassicParams,
    Format,
    Graph,
    Name,
    Residual,
    SelfAttention,
    amend,
    fused_by_head,
    register,
)


@dataclass(frozen=True)
class BloomParams(ClassicParams):
    n_embd: int = amend(ClassicParams, "n_embd", hf=("hidden_size", "n_embed"))
    n_layer: int = amend(ClassicParams, "n_layer", hf=("n_layer", "num_hidden_layers"))
    n_head: int = amend(ClassicParams, "n_head", hf=("n_head", "num_attention_heads"), draws=(3,))
    tied: bool = amend(ClassicParams, "tied", True)

    def check(self) -> None:
        super().check()
        self.require("n_ff", 4 * self.n_embd, "transformers fixes it at four times n_embd")

    @property
    def slopes(self) -> tuple[float, ...]:
        """Falling evenly to 2**-8. Heads beyond a power of two take the slopes in between."""
        n = 1 << (self.n_head.bit_length() - 1)
        steps = (i + 1 if i < n else i - n + 0.5 for i in range(self.n_head))
        return tuple(2 ** (-8 * step / n) for step in steps)


@register
class Bloom(ClassicDecoder[BloomParams]):
    name = "bloom"
    hf_type = "bloom"
    hf_class = "BloomForCausalLM"
    hf_embedding = "transformer.word_embeddings"
    hf_layers = "transformer.h"
    hf_norm = "transformer.ln_f"
    hparams = BloomParams

    def trunk(self, hp: BloomParams, places: Sequence[Name]) -> Block:
        first_norm = self.norm(hp, Name("token_embd_norm", "transformer.word_embeddings_layernorm"))
        return Chain(first_norm, super().trunk(hp, places))

    def layer(self, hp: BloomParams, at: Name) -> Block:
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                SelfAttention(
                    at(hf="self_attention"),
                    hp,
                    rope=None,
                    slopes=hp.slopes,
                    bias=True,
                    output_bias=True,
                    fused="query_key_value",
                    fused_order=fused_by_head(hp.n_head),
                    hf_output="dense",
                ),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "post_attention_layernorm")),
                MLP(at(hf="mlp"), hp.n_embd, hp.n_ff, Graph.gelu, hf=("dense_h_to_4h", "dense_4h_to_h"), bias=True),
            ),
        )

    def implied_keys(self, hp: BloomParams, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"apply_residual_connection_post_layernorm": False}
