"""Gemma 3: sliding-window layers with a full one after every few, and a rotation base for each kind."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Block,
    Chain,
    Codec,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    Name,
    Residual,
    RMSNorm,
    Rope,
    RopeParams,
    SelfAttention,
    Softcap,
    Source,
    Window,
    hparam,
    register,
)


def _hf_period(file: Source) -> Any:
    kinds = file.values.get("layer_types") or []
    if "full_attention" in kinds:
        return kinds.index("full_attention") + 1
    return file.values.get("sliding_window_pattern") or file.values["_sliding_window_pattern"]


@dataclass(frozen=True)
class Gemma3Params(RopeParams):
    hf_rope_group = "rope_parameters.full_attention."

    # Six, because llama.cpp aborts without a full layer, and its older builds fix the period at six.
    n_layer: int = hparam(6, gguf="block_count", hf="num_hidden_layers", high=1024)
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    window: int = hparam(8, gguf="attention.sliding_window", hf="sliding_window", draws=(2, 3, 4, 16))
    window_period: int = hparam(
        6,
        gguf="attention.sliding_window_pattern",
        hf=Codec(_hf_period, lambda hp: {"sliding_window_pattern": hp.window_period}),
        absent=6,
        draws=(2,),
    )
    window_rope_base: float = hparam(
        1000.0,
        gguf="rope.freq_base_swa",
        hf=("rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq"),
        absent=10000.0,
    )
    logit_cap: float = hparam(
        0.0,
        gguf="final_logit_softcapping",
        hf=Codec(
            lambda file: file.values["final_logit_softcapping"],
            lambda hp: {"final_logit_softcapping": hp.logit_cap or None},
        ),
        absent=0.0,
        low=0,
    )

    def is_windowed(self, layer: int) -> bool:
        return (layer + 1) % self.window_period != 0

    @property
    def query_scalar(self) -> int:
        """GGUF does not store this. The 27B model, known by its 62 layers, differs from the rest."""
        return self.n_embd // self.n_head if self.n_layer == 62 else self.head_dim


@register
class Gemma3(Decoder[Gemma3Params]):
    name = "gemma3"
    hf_type = "gemma3_text"
    hf_class = "Gemma3ForCausalLM"
    hparams = Gemma3Params

    def layer(self, hp: Gemma3Params, at: Name) -> Block:
        windowed = hp.is_windowed(at.layer)
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                SelfAttention(
                    at(hf="self_attn"),
                    hp,
                    rope=Rope.of(hp.head_dim, hp.window_rope_base) if windowed else hp.rope(),
                    window=Window(hp.window) if windowed else None,
                    scale=hp.query_scalar**-0.5,
                    head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, centred=True),
                ),
                self.norm(hp, at("post_attention_norm", "post_attention_layernorm")),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "pre_feedforward_layernorm")),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff, Graph.gelu),
                self.norm(hp, at("post_ffw_norm", "post_feedforward_layernorm")),
            ),
        )

    def norm(self, hp: Gemma3Params, at: Name) -> Block:
        return RMSNorm(at, hp.n_embd, hp.eps, centred=True)

    def embedding_scale(self, hp: Gemma3Params) -> float:
        return math.sqrt(hp.n_embd)

    def after_logits(self, hp: Gemma3Params) -> Block:
        return Softcap(hp.logit_cap)

    def implied_keys(self, hp: Gemma3Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": hp.query_scalar,
            "layer_types": ["sliding_attention" if hp.is_windowed(i) else "full_attention" for i in range(hp.n_layer)],
            "rope_parameters.sliding_attention.rope_type": "default",
            "use_bidirectional_attention": False,
        }
