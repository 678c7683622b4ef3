"""GPT-NeoX and Pythia: only the start of each head is rotated, and attention runs beside the feed-forward block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    MLP,
    Block,
    Chain,
    ClassicDecoder,
    ClassicParams,
    Codec,
    Format,
    Graph,
    Name,
    PartialRopeParams,
    Residual,
    SelfAttention,
    Sum,
    amend,
    fused_by_head,
    hparam,
    register,
)

_IS_EXACT = {"gelu": True, "gelu_new": False, "gelu_fast": False, "gelu_pytorch_tanh": False}


@dataclass(frozen=True)
class GptNeoXParams(ClassicParams, PartialRopeParams):
    eps: float = amend(ClassicParams, "eps", hf="layer_norm_eps")
    parallel: bool = hparam(True, gguf="use_parallel_residual", hf="use_parallel_residual", absent=True)
    exact_gelu: bool = hparam(
        False,
        gguf=Codec(lambda file: None),  # llama.cpp always approximates it
        hf=Codec(
            lambda file: _IS_EXACT.get(name := file.values.get("hidden_act", "gelu"), name),
            lambda hp: {"hidden_act": "gelu" if hp.exact_gelu else "gelu_pytorch_tanh"},
        ),
        absent=False,
    )

    def check(self) -> None:
        super().check()
        self.require("tied", False, "llama.cpp needs this architecture's output weights")


@register
class GptNeoX(ClassicDecoder[GptNeoXParams]):
    name = "gptneox"
    hf_type = "gpt_neox"
    hf_class = "GPTNeoXForCausalLM"
    hf_embedding = "gpt_neox.embed_in"
    hf_layers = "gpt_neox.layers"
    hf_norm = "gpt_neox.final_layer_norm"
    hf_output = "embed_out"
    hparams = GptNeoXParams

    def layer(self, hp: GptNeoXParams, at: Name) -> Block:
        attention = Chain(
            self.norm(hp, at("attn_norm", "input_layernorm")),
            SelfAttention(
                at(hf="attention"),
                hp,
                rope=hp.rope(),
                bias=True,
                output_bias=True,
                fused="query_key_value",
                fused_order=fused_by_head(hp.n_head),
                hf_output="dense",
            ),
        )
        gelu = Graph.gelu_erf if hp.exact_gelu else Graph.gelu
        feed_forward = Chain(
            self.norm(hp, at("ffn_norm", "post_attention_layernorm")),
            MLP(at(hf="mlp"), hp.n_embd, hp.n_ff, gelu, hf=("dense_h_to_4h", "dense_4h_to_h"), bias=True),
        )
        if hp.parallel:
            return Residual(Sum(attention, feed_forward))
        return Chain(Residual(attention), Residual(feed_forward))

    def courtesy_keys(self, hp: GptNeoXParams, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"rotary_emb_base": hp.rope_base, "rotary_pct": hp.rope_fraction}
