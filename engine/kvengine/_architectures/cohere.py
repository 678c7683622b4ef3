"""Command R7B: only the sliding-window layers rotate, so a shift must leave the full layers' keys alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Block,
    Decoder,
    Format,
    GatedMLP,
    HParams,
    LayerNorm,
    Name,
    Residual,
    RopeParams,
    Scale,
    SelfAttention,
    Sum,
    WindowParams,
    amend,
    hparam,
    register,
)


@dataclass(frozen=True)
class Cohere2Params(WindowParams, RopeParams):
    heads_fill_width = True

    n_layer: int = amend(HParams, "n_layer", 4)
    eps: float = amend(HParams, "eps", gguf="attention.layer_norm_epsilon", hf="layer_norm_eps")
    tied: bool = amend(HParams, "tied", True)
    window_period: int = amend(WindowParams, "window_period", 4, absent=4, draws=(2,))
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    logit_scale: float = hparam(0.125, gguf="logit_scale", hf="logit_scale", absent=0.0625)

    def check(self) -> None:
        super().check()
        self.require("tied", True, "llama.cpp has no output weights for this architecture")


@register
class Cohere2(Decoder[Cohere2Params]):
    name = "cohere2"
    hf_type = "cohere2"
    hf_class = "Cohere2ForCausalLM"
    hparams = Cohere2Params

    def layer(self, hp: Cohere2Params, at: Name) -> Block:
        window = hp.window_of(at.layer)
        rope = hp.rope(interleaved=True) if window else None
        return Residual(
            self.norm(hp, at("attn_norm", "input_layernorm")),
            Sum(
                SelfAttention(at(hf="self_attn"), hp, rope=rope, window=window),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff),
            ),
        )

    def norm(self, hp: Cohere2Params, at: Name) -> Block:
        return LayerNorm(at, hp.n_embd, hp.eps, bias=False)

    def after_logits(self, hp: Cohere2Params) -> Block:
        return Scale(hp.logit_scale)

    def implied_keys(self, hp: Cohere2Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"rope.dimension_count": hp.head_dim}
        return {"hidden_act": "silu", "layer_types": hp.layer_types()}
