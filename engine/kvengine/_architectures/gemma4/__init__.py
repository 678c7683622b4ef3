"""Gemma 4: full layers with wider heads than the window layers have, and last layers that read earlier layers' keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvengine.ext import (
    Block,
    Chain,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    Name,
    Residual,
    RMSNorm,
    SelfAttention,
    Softcap,
    Tensor,
    Weight,
    register,
)

from .params import Gemma4Params
from .trunk import Trunk


class _Attention(SelfAttention):
    def __init__(self, at: Name, hp: Gemma4Params) -> None:
        window = hp.window_of(at.layer)
        gain = 1 / math.sqrt(math.sqrt(hp.head_dim))  # scores are not scaled, so the norms' weights must do that
        super().__init__(
            at,
            hp,
            rope=hp.window_rope() if window else hp.rope(),
            window=window,
            scale=1.0,
            head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, gain=gain),
        )
        self.eps = hp.eps
        if hp.keys_as_values and not window:
            del self.projections[2]
        if at.layer >= hp.n_layer_kv:
            self.spec = replace(self.spec, source=hp.n_layer_kv - (2 if window else 1))
            idle = Chain(*self.projections[1:], self.k_norm).declared(Weight)
            self.unused = [replace(weight, unused=True) for weight in idle]
            self.projections, self.k_norm = self.projections[:1], Chain()

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads = zip(self.projections, self.counts, strict=False)
        q, *kv = (project(g, x).reshape(-1, n, self.spec.key_width) for project, n in heads)
        k, v = (self.k_norm(g, kv[0]), g.rms_norm(kv[-1], None, self.eps)) if kv else (None, None)
        return self.output(g, self.attended(g, self.q_norm(g, q), k, v))


@register
class Gemma4(Decoder[Gemma4Params]):
    name = "gemma4"
    hf_type = "gemma4_text"
    hf_class = "Gemma4ForCausalLM"
    hparams = Gemma4Params

    def layer(self, hp: Gemma4Params, at: Name) -> Block:
        hp = hp.of_layer(at.layer)
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                _Attention(at(hf="self_attn"), hp),
                self.norm(hp, at("post_attention_norm", "post_attention_layernorm")),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "pre_feedforward_layernorm")),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff, Graph.gelu),
                self.norm(hp, at("post_ffw_norm", "post_feedforward_layernorm")),
            ),
        )

    def trunk(self, hp: Gemma4Params, places: Sequence[Name]) -> Block:
        return Trunk(hp, places, [self.layer(hp, at) for at in places])

    def embedding_scale(self, hp: Gemma4Params) -> float:
        return math.sqrt(hp.n_embd)

    def after_logits(self, hp: Gemma4Params) -> Block:
        return Softcap(hp.logit_cap)

    def implied_keys(self, hp: Gemma4Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"attention.sliding_window_pattern": [bool(hp.window_of(i)) for i in range(hp.n_layer)]}
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": hp.layer_types(),
            "vocab_size_per_layer_input": hp.n_vocab,
            "enable_moe_block": False,
            hp.hf_rope_group + "rope_type": "proportional",
        }
