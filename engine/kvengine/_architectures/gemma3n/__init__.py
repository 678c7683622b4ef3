"""Gemma 3n: the last layers have no keys or values of their own, and read those of an earlier layer of their kind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from kvengine.ext import (
    Array,
    Block,
    Chain,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    Linear,
    Name,
    Op,
    Residual,
    RMSNorm,
    Scale,
    SelfAttention,
    Softcap,
    Sum,
    Tensor,
    Weight,
    fused,
    register,
)

from .altup import COPIES, AltUpLayer, AltUpTrunk
from .params import N_SPARSE, Gemma3nParams


class _Attention(SelfAttention):
    def __init__(self, at: Name, hp: Gemma3nParams) -> None:
        window = hp.window_of(at.layer)
        rope = hp.window_rope() if window else hp.rope()
        gain = 1 / math.sqrt(math.sqrt(hp.head_dim))  # scores are not scaled, so the norms' weights must do that
        super().__init__(
            at,
            hp,
            rope=rope,
            window=window,
            scale=1.0,
            head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, gain=gain),
        )
        self.eps = hp.eps
        if at.layer >= hp.n_layer_kv:
            self.spec = replace(self.spec, source=hp.n_layer_kv - (2 if window else 1))
            idle = Chain(*self.projections[1:], self.k_norm).declared(Weight)
            self.unused = [replace(weight, unused=True) for weight in idle]
            self.projections, self.k_norm = self.projections[:1], Chain()

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        if self.spec.source is None:
            q, k, v = self.heads(g, x)
            return self.output(g, self.attended(g, q, k, g.rms_norm(v, None, self.eps)))
        q = self.projections[0](g, x).reshape(-1, self.counts[0], self.spec.key_width)
        return self.output(g, self.attended(g, self.q_norm(g, q), None, None))


@fused
def _excess(xp: Any, out: Array, centred: Array, variance: Array, cutoff: float) -> None:
    xp.maximum(centred - xp.sqrt(variance) * cutoff, 0.0, out=out)


def _strongest(xp: Any, out: Array, x: Array, *, cutoff: float) -> None:
    centred = x - x.mean(axis=-1, keepdims=True)
    _excess(xp, out, centred, (centred * centred).mean(axis=-1, keepdims=True), cutoff)


STRONGEST = Op("strongest", _strongest)


@register
class Gemma3n(Decoder[Gemma3nParams]):
    name = "gemma3n"
    hf_type = "gemma3n_text"
    hf_class = "Gemma3nForCausalLM"
    llama_cpp_pins: ClassVar[Mapping[str, Any]] = {"n_layer_kv": 20}
    hparams = Gemma3nParams

    def layer(self, hp: Gemma3nParams, at: Name) -> Block:
        def norm(gguf: str, hf: str, gain: float = 1.0) -> Block:
            return RMSNorm(at(gguf, hf), hp.n_embd, hp.eps, gain=gain)

        def activation(g: Graph, x: Tensor) -> Tensor:
            return g.gelu(g.apply(STRONGEST, x, cutoff=hp.cutoff) if at.layer < N_SPARSE else x)

        laurel = Residual(
            Linear(at("laurel_l", "laurel.linear_left"), hp.n_embd, hp.laurel_rank),
            Linear(at("laurel_r", "laurel.linear_right"), hp.laurel_rank, hp.n_embd),
            norm("laurel_post_norm", "laurel.post_laurel_norm"),
        )
        attention = Chain(_Attention(at(hf="self_attn"), hp), norm("post_attention_norm", "post_attention_layernorm"))
        compute = Chain(
            Residual(norm("attn_norm", "input_layernorm"), Sum(attention, laurel)),
            Scale(math.sqrt(0.5)),
            Residual(
                norm("ffn_norm", "pre_feedforward_layernorm"),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff, activation),
                norm("post_ffw_norm", "post_feedforward_layernorm", gain=0.25),
            ),
        )
        return AltUpLayer(at, hp, compute)

    def trunk(self, hp: Gemma3nParams, places: Sequence[Name]) -> Block:
        return AltUpTrunk(hp, places, [self.layer(hp, at) for at in places])

    def embedding_scale(self, hp: Gemma3nParams) -> float:
        return math.sqrt(hp.n_embd)

    def after_logits(self, hp: Gemma3nParams) -> Block:
        return Softcap(hp.logit_cap)

    def implied_keys(self, hp: Gemma3nParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"altup.active_idx": 0, "altup.num_inputs": COPIES}
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": hp.layer_types(),
            "altup_active_idx": 0,
            "altup_num_inputs": COPIES,
            "altup_correct_scale": True,
        }
