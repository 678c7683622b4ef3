"""Phi-3: like Llama, with fused projections and, in later models, a partial rotation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Apply,
    Block,
    Chain,
    Decoder,
    Format,
    Graph,
    Linear,
    Name,
    PartialRopeParams,
    Residual,
    SelfAttention,
    Tensor,
    Window,
    amend,
    hparam,
    null_for_zero,
    register,
)


@dataclass(frozen=True)
class Phi3Params(PartialRopeParams):
    heads_fill_width = True

    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    rope_fraction: float = amend(PartialRopeParams, "rope_fraction", 1.0, absent=1.0, draws=(0.75,))
    # transformers allows only LongRoPE here, which the engines switch on at different moments.
    rope_scaling: str = amend(PartialRopeParams, "rope_scaling", choices=("none",), draws=())
    # llama.cpp ignores the window that a Phi-3 file gives.
    window: int = hparam(0, hf=null_for_zero("sliding_window", "window"), absent=0, low=0)


def _gated(g: Graph, x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return g.silu(x[..., :half]) * x[..., half:]


@register
class Phi3(Decoder[Phi3Params]):
    name = "phi3"
    hf_type = "phi3"
    hf_class = "Phi3ForCausalLM"
    hparams = Phi3Params

    def layer(self, hp: Phi3Params, at: Name) -> Block:
        window = Window(hp.window) if hp.window else None
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                SelfAttention(at(hf="self_attn"), hp, rope=hp.rope(), window=window, fused="qkv_proj"),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "post_attention_layernorm")),
                Linear(at("ffn_up", "mlp.gate_up_proj"), hp.n_embd, 2 * hp.n_ff),
                Apply(_gated),
                Linear(at("ffn_down", "mlp.down_proj"), hp.n_ff, hp.n_embd),
            ),
        )

    def implied_keys(self, hp: Phi3Params, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"hidden_act": "silu"}

    def courtesy_keys(self, hp: Phi3Params, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"original_max_position_embeddings": hp.n_ctx_train}
