"""Llama 4: three layers attend within chunks of positions; the fourth sees everything, unrotated."""

from collections.abc import Mapping
from typing import Any, ClassVar

from kvengine.ext import (
    TRANSPOSED,
    Apply,
    Array,
    Block,
    Chain,
    Decoder,
    Experts,
    Format,
    GatedMLP,
    Graph,
    Name,
    Op,
    Residual,
    SelfAttention,
    Sum,
    Tensor,
    Window,
    register,
)

from .params import Llama4Params


def _sharpen(xp: Any, out: Array, q: Array, positions: Array, *, period: int) -> None:
    factors = xp.log1p(xp.floor((positions + 1) / period)) * 0.1 + 1
    xp.multiply(q, factors.astype(q.dtype).reshape(-1, 1, 1), out=out)


SHARPEN = Op("sharpen", _sharpen)


class _Attention(SelfAttention):
    def __init__(self, at: Name, hp: Llama4Params) -> None:
        if hp.is_chunked(at.layer):
            # A norm without weights commutes with the rotation, which it follows in the original.
            norm = Apply(lambda g, x: g.rms_norm(x, None, hp.eps)) if hp.qk_norm else Chain()
            chunk = Window(hp.chunk, chunked=True)
            super().__init__(at, hp, rope=hp.rope(interleaved=True), window=chunk, head_norm=lambda at: norm)
        else:
            super().__init__(at, hp, rope=None)
            self.q_norm = Apply(lambda g, q: g.apply(SHARPEN, q, g.positions(), period=hp.temperature_period))


class _Experts(Experts):
    """An expert's share scales its input."""

    def __init__(self, at: Name, hp: Llama4Params) -> None:
        names = ("router.weight", "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
        super().__init__(at, hp.n_embd, hp.n_ff_expert, hp.n_expert, hp.n_expert_used, hf=names, gating="sigmoid")
        self.store(transform=TRANSPOSED, hf_axis=2)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        shares = self.shares(g, g.linear(x, g.weight(self.router.name)))
        gate, up = (wide * shares for wide in self.widened(g, x))
        return self.mixed(g, g.silu(gate) * up)


@register
class Llama4(Decoder[Llama4Params]):
    name = "llama4"
    hf_type = "llama4_text"
    hf_class = "Llama4ForCausalLM"
    llama_cpp_pins: ClassVar[Mapping[str, Any]] = {"chunk": 8192, "temperature_period": 8192}
    hparams = Llama4Params

    def layer(self, hp: Llama4Params, at: Name) -> Block:
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), _Attention(at(hf="self_attn"), hp)),
            Residual(
                self.norm(hp, at("ffn_norm", "post_attention_layernorm")), self._feed_forward(hp, at(hf="feed_forward"))
            ),
        )

    def _feed_forward(self, hp: Llama4Params, at: Name) -> Block:
        if (at.layer + 1) % hp.expert_period:
            return GatedMLP(at, hp.n_embd, hp.n_ff)
        return Sum(_Experts(at, hp), GatedMLP(at(hf="shared_expert"), hp.n_embd, hp.n_ff_expert, suffix="_shexp"))

    def implied_keys(self, hp: Llama4Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"rope.dimension_count": hp.head_dim, "attention.sliding_window": hp.chunk}
        kinds = ["chunked_attention" if hp.is_chunked(i) else "full_attention" for i in range(hp.n_layer)]
        return {"hidden_act": "silu", "layer_types": kinds, "attn_scale": 0.1}
