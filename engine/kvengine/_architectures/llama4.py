"""Llama 4: three layers attend within chunks of positions; the fourth sees everything, unrotated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kvengine.ext import (
    TRANSPOSED,
    Apply,
    Array,
    Block,
    Chain,
    Codec,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    GatedMLP,
    Graph,
    HParams,
    LlamaRopeParams,
    ModelError,
    Name,
    Op,
    Residual,
    SelfAttention,
    Source,
    Sum,
    Tensor,
    Window,
    amend,
    hparam,
    register,
)

_PERIOD = 4
_N_EXPERT_UNNORMED = 128  # GGUF has no key for qk_norm; Maverick, which lacks the norm, is known by this


def _gguf_qk_norm(hp: "Llama4Params") -> dict[str, Any]:
    hp.require("qk_norm", hp.n_expert != _N_EXPERT_UNNORMED, "in a GGUF file it follows from n_expert")
    return {}


def _hf_temperature_period(file: Source) -> Any:
    if not file.values.get("attn_temperature_tuning", True):
        raise ModelError("Llama 4 without attn_temperature_tuning is not implemented")
    return file.values["floor_scale"]


@dataclass(frozen=True)
class Llama4Params(LlamaRopeParams, ExpertParams):
    n_layer: int = amend(HParams, "n_layer", _PERIOD)
    rope_scaling: str = amend(LlamaRopeParams, "rope_scaling", choices=("none", "linear", "llama3"), draws=("llama3",))
    chunk: int = hparam(8, gguf="attention.chunk_size", hf="attention_chunk_size", absent=8192, draws=(2, 3, 4, 16))
    temperature_period: int = hparam(
        8,
        gguf="attention.temperature_length",
        hf=Codec(_hf_temperature_period, lambda hp: {"floor_scale": hp.temperature_period}),
        absent=8192,
    )
    n_expert: int = amend(ExpertParams, "n_expert", hf="num_local_experts")
    qk_norm: bool = hparam(
        True,
        gguf=Codec(lambda file: file.values["expert_count"] != _N_EXPERT_UNNORMED, _gguf_qk_norm),
        hf="use_qk_norm",
        absent=True,
    )
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size_mlp")
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="intermediate_size")
    expert_period: int = hparam(2, gguf="interleave_moe_layer_step", hf="interleave_moe_layer_step", absent=1)

    def is_chunked(self, layer: int) -> bool:
        return (layer + 1) % _PERIOD != 0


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
