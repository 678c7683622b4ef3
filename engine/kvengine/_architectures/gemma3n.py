"""Gemma 3n: the last layers have no keys or values of their own, and read those of an earlier layer of their kind.

The residual stream is four copies, of which a layer computes one and estimates the rest ("AltUp").
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from kvengine.ext import (
    Apply,
    Array,
    Block,
    Chain,
    Codec,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    HParams,
    Linear,
    ModelError,
    Name,
    Op,
    Residual,
    RMSNorm,
    Role,
    Scale,
    SelfAttention,
    Softcap,
    Source,
    Sum,
    Tensor,
    Transform,
    TwoRopeParams,
    Weight,
    WindowParams,
    amend,
    hparam,
    register,
)

_COPIES = 4
_N_SPARSE = 10  # the first layers keep only the strongest gates
_CUTOFF = 1.6448533535  # in standard deviations, which keeps 5%


def _same_in_every_layer(key: str) -> Codec:
    """Published files give `n_ff` as a list. If its widths differ, the tensors will not fit."""

    def read(file: Source) -> Any:
        return widths[0] if isinstance(widths := file.values[key], list) else widths

    return Codec(read, lambda hp: {key: hp.n_ff})


def _hf_n_layer_kv(file: Source) -> Any:
    return file.values["num_hidden_layers"] - file.values["num_kv_shared_layers"]


@dataclass(frozen=True)
class Gemma3nParams(WindowParams, TwoRopeParams):
    n_embd: int = amend(HParams, "n_embd", 32)
    n_layer: int = amend(HParams, "n_layer", 4)
    # Where no gate passes the cutoff, a norm with the usual epsilon would magnify rounding.
    eps: float = amend(HParams, "eps", 1e-2)
    tied: bool = amend(HParams, "tied", True)
    n_ff: int = hparam(
        32, gguf=_same_in_every_layer("feed_forward_length"), hf=_same_in_every_layer("intermediate_size")
    )
    # A folder has no embedding by layer for the image and audio tokens. A GGUF file has zeros there.
    n_vocab_text: int = hparam(
        288, gguf=Codec(lambda file: None), hf="vocab_size_per_layer_input", absent=lambda hp: hp["n_vocab"]
    )
    n_layer_kv: int = hparam(
        2,
        gguf=Codec(
            lambda file: file.values["block_count"] - int(file.values["attention.shared_kv_layers"]),
            lambda hp: {"attention.shared_kv_layers": hp.n_layer - hp.n_layer_kv},
        ),
        hf=Codec(_hf_n_layer_kv, lambda hp: {"num_kv_shared_layers": hp.n_layer - hp.n_layer_kv}),
    )
    cutoff: float = hparam(
        _CUTOFF,
        gguf=Codec(
            lambda file: file.values["activation_sparsity_scale"][0],
            lambda hp: {"activation_sparsity_scale": hp.by_layer(hp.cutoff, -math.inf)},
        ),
        hf=Codec(
            lambda file: NormalDist().inv_cdf(file.values["activation_sparsity_pattern"][0]),
            lambda hp: {"activation_sparsity_pattern": hp.by_layer(NormalDist().cdf(hp.cutoff), 0.0)},
        ),
        absent=_CUTOFF,
        high=5,
    )
    # llama.cpp fixes these two, and GGUF has no key for the second.
    n_embd_by_layer: int = hparam(256, gguf="embedding_length_per_layer_input", hf="hidden_size_per_layer_input")
    laurel_rank: int = hparam(64, hf="laurel_rank", absent=64)
    logit_cap: float = hparam(30.0, hf="final_logit_softcapping", absent=30.0)

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        # llama.cpp divides the variance by n - 1 and transformers by n. With this cutoff, both keep the same gates.
        derived = {"cutoff": _CUTOFF * math.sqrt(values["n_ff"] / max(1, values["n_ff"] - 1))}
        return (
            super().following(values, given)
            | derived
            | {"n_layer": values["n_layer_kv"] + 2, "n_vocab_text": values["n_vocab"]}
        )

    def check(self) -> None:
        super().check()
        self.require_multiple("n_layer_kv", "window_period")
        if self.n_layer_kv > self.n_layer:
            raise ModelError(f"n_layer_kv ({self.n_layer_kv}) must not exceed n_layer ({self.n_layer})")

    def by_layer(self, sparse: float, dense: float) -> list[float]:
        return [sparse if i < _N_SPARSE else dense for i in range(self.n_layer)]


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


def _strongest(xp: Any, out: Array, x: Array, *, cutoff: float) -> None:
    centred = x - x.mean(axis=-1, keepdims=True)
    xp.maximum(centred - xp.sqrt((centred * centred).mean(axis=-1, keepdims=True)) * cutoff, 0.0, out=out)


def _as_long(xp: Any, out: Array, x: Array, model: Array) -> None:
    squares = (model * model).mean(axis=-1, keepdims=True) / xp.maximum((x * x).mean(axis=-1, keepdims=True), 1e-5)
    xp.multiply(x, xp.sqrt(squares), out=out)


STRONGEST = Op("strongest", _strongest)
AS_LONG = Op("as_long", _as_long)
MIX_COPIES = Op("mix_copies", lambda xp, out, copies, shares: xp.matmul(shares, copies, out=out))


class _Layer(Block):
    """On (tokens, copies, width)."""

    def __init__(self, at: Name, hp: Gemma3nParams) -> None:
        def norm(gguf: str, hf: str) -> Block:
            return RMSNorm(at(gguf, hf), hp.n_embd, hp.eps)

        def activation(g: Graph, x: Tensor) -> Tensor:
            return g.gelu(g.apply(STRONGEST, x, cutoff=hp.cutoff) if at.layer < _N_SPARSE else x)

        self.router = Chain(
            norm("altup_router_norm", "altup.router_norm"),
            Scale(1 / hp.n_embd),
            Linear(at("altup_router", "altup.modality_router"), hp.n_embd, _COPIES, gain=4),
            Apply(Graph.tanh),
        )
        self.predict = Linear(at("altup_predict_coef", "altup.prediction_coefs"), _COPIES, _COPIES**2)
        self.correct = Linear(at("altup_correct_coef", "altup.correction_coefs"), _COPIES, _COPIES)
        laurel = Residual(
            Linear(at("laurel_l", "laurel.linear_left"), hp.n_embd, hp.laurel_rank),
            Linear(at("laurel_r", "laurel.linear_right"), hp.laurel_rank, hp.n_embd),
            norm("laurel_post_norm", "laurel.post_laurel_norm"),
        )
        attention = Chain(_Attention(at(hf="self_attn"), hp), norm("post_attention_norm", "post_attention_layernorm"))
        self.compute = Chain(
            Residual(norm("attn_norm", "input_layernorm"), Sum(attention, laurel)),
            Scale(math.sqrt(0.5)),
            Residual(
                norm("ffn_norm", "pre_feedforward_layernorm"),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff, activation),
                RMSNorm(at("post_ffw_norm", "post_feedforward_layernorm"), hp.n_embd, hp.eps, gain=0.25),
            ),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = x + g.apply(MIX_COPIES, x, self.predict(g, self.router(g, x[:, 0])).reshape(-1, _COPIES, _COPIES))
        computed = self.compute(g, x[:, 0])
        trust = self.correct(g, self.router(g, computed)) + 1
        return x + (computed - x[:, 0]).reshape(-1, 1, x.shape[-1]) * trust.reshape(-1, _COPIES, 1)


class _Trunk(Block):
    """Makes the copies, adds each layer's own embedding of the token to all but the first, and averages them."""

    def __init__(self, hp: Gemma3nParams, places: Sequence[Name], layers: Sequence[Block]) -> None:
        n_embd, width = hp.n_embd, hp.n_embd_by_layer
        self.hp, self.layers = hp, layers
        padded = Transform(lambda w: w[: hp.n_vocab_text], lambda w: np.pad(w, ((0, hp.n_vocab - len(w)), (0, 0))))
        self.table = Name("per_layer_token_embd", "model.embed_tokens_per_layer").weight.declare(
            (hp.n_vocab, hp.n_layer * width), Role.EMBEDDING, gain=1 / math.sqrt(width), transform=padded
        )
        self.project = Linear(
            Name("per_layer_model_proj", "model.per_layer_model_projection"), n_embd, hp.n_layer * width
        )
        self.norm = RMSNorm(Name("per_layer_proj_norm", "model.per_layer_projection_norm"), width, hp.eps)
        self.spread, self.gather = (
            Name(gguf, f"model.{hf}.{{}}").weight.declare(
                (_COPIES - 1, n_embd, n_embd), Role.PROJECTION, hf_parts=range(_COPIES - 1)
            )
            for gguf, hf in (("altup_proj", "altup_projections"), ("altup_unembd_proj", "altup_unembed_projections"))
        )
        self.scales = [
            at("altup_correct_scale.weight", "altup.correct_output_scale").declare((n_embd,), Role.NORM)
            for at in places
        ]
        self.gates = [Linear(at("inp_gate", "per_layer_input_gate"), n_embd, width) for at in places]
        self.backs = [
            Chain(
                Linear(at("proj", "per_layer_projection"), width, n_embd),
                RMSNorm(at("post_norm", "post_per_layer_input_norm"), n_embd, hp.eps, gain=0.25),
            )
            for at in places
        ]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_embd, width = self.hp.n_embd, self.hp.n_embd_by_layer
        by_layer = (-1, self.hp.n_layer, width)
        projected = self.norm(g, self.project(g, x).reshape(*by_layer) * n_embd**-0.5)
        own = (projected + g.rows(g.weight(self.table.name), g.tokens()).reshape(*by_layer) * width**0.5) * 0.5**0.5
        spread = (g.apply(AS_LONG, g.linear(x, g.weight(self.spread.name)[i]), x) for i in range(_COPIES - 1))
        x = g.concat(x, *spread).reshape(-1, _COPIES, n_embd)
        for i in g.layers():
            x = self.layers[i](g, x)
            gate = g.gelu(self.gates[i](g, x[:, 0] * g.weight(self.scales[i].name)))
            others = x[:, 1:] + self.backs[i](g, gate * own[:, i]).reshape(-1, 1, n_embd)
            x = g.concat(x[:, 0], others.reshape(-1, (_COPIES - 1) * n_embd)).reshape(-1, _COPIES, n_embd)
        others = g.apply(AS_LONG, g.linear_by_head(x[:, 1:], g.weight(self.gather.name)), x[:, :1])
        return sum((others[:, i] for i in range(_COPIES - 1)), x[:, 0]) * (1 / _COPIES)


@register
class Gemma3n(Decoder[Gemma3nParams]):
    name = "gemma3n"
    hf_type = "gemma3n_text"
    hf_class = "Gemma3nForCausalLM"
    llama_cpp_pins: ClassVar[Mapping[str, Any]] = {"n_layer_kv": 20}
    hparams = Gemma3nParams

    def layer(self, hp: Gemma3nParams, at: Name) -> Block:
        return _Layer(at, hp)

    def trunk(self, hp: Gemma3nParams, places: Sequence[Name]) -> Block:
        return _Trunk(hp, places, [self.layer(hp, at) for at in places])

    def embedding_scale(self, hp: Gemma3nParams) -> float:
        return math.sqrt(hp.n_embd)

    def after_logits(self, hp: Gemma3nParams) -> Block:
        return Softcap(hp.logit_cap)

    def implied_keys(self, hp: Gemma3nParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"altup.active_idx": 0, "altup.num_inputs": _COPIES}
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": hp.layer_types(),
            "altup_active_idx": 0,
            "altup_num_inputs": _COPIES,
            "altup_correct_scale": True,
        }
