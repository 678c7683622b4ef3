"""AltUp: the residual stream as four copies, of which a layer computes one and estimates the rest."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvengine.ext import (
    Apply,
    Array,
    Block,
    Chain,
    Graph,
    Linear,
    Name,
    Op,
    RMSNorm,
    Role,
    Scale,
    Tensor,
    Transform,
    fused,
)

from .params import Gemma3nParams

COPIES = 4


@fused
def _stretch(xp: Any, out: Array, x: Array, own_square: Array, wanted_square: Array) -> None:
    xp.multiply(x, xp.sqrt(wanted_square / xp.maximum(own_square, 1e-5)), out=out)


def _as_long(xp: Any, out: Array, x: Array, model: Array) -> None:
    _stretch(xp, out, x, (x * x).mean(axis=-1, keepdims=True), (model * model).mean(axis=-1, keepdims=True))


AS_LONG = Op("as_long", _as_long)
MIX_COPIES = Op("mix_copies", lambda xp, out, copies, shares: xp.matmul(shares, copies, out=out))


class AltUpLayer(Block):
    """On (tokens, copies, width). `compute` is an ordinary layer, which sees the first copy."""

    def __init__(self, at: Name, hp: Gemma3nParams, compute: Block) -> None:
        self.router = Chain(
            RMSNorm(at("altup_router_norm", "altup.router_norm"), hp.n_embd, hp.eps),
            Scale(1 / hp.n_embd),
            Linear(at("altup_router", "altup.modality_router"), hp.n_embd, COPIES, gain=4),
            Apply(Graph.tanh),
        )
        self.predict = Linear(at("altup_predict_coef", "altup.prediction_coefs"), COPIES, COPIES**2)
        self.correct = Linear(at("altup_correct_coef", "altup.correction_coefs"), COPIES, COPIES)
        self.compute = compute

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = x + g.apply(MIX_COPIES, x, self.predict(g, self.router(g, x[:, 0])).reshape(-1, COPIES, COPIES))
        computed = self.compute(g, x[:, 0])
        trust = self.correct(g, self.router(g, computed)) + 1
        return x + (computed - x[:, 0]).reshape(-1, 1, x.shape[-1]) * trust.reshape(-1, COPIES, 1)


class AltUpTrunk(Block):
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
                (COPIES - 1, n_embd, n_embd), Role.PROJECTION, hf_parts=range(COPIES - 1)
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
        spread = (g.apply(AS_LONG, g.linear(x, g.weight(self.spread.name)[i]), x) for i in range(COPIES - 1))
        x = g.concat(x, *spread).reshape(-1, COPIES, n_embd)
        for i in g.layers():
            x = self.layers[i](g, x)
            gate = g.gelu(self.gates[i](g, x[:, 0] * g.weight(self.scales[i].name)))
            others = x[:, 1:] + self.backs[i](g, gate * own[:, i]).reshape(-1, 1, n_embd)
            x = g.concat(x[:, 0], others.reshape(-1, (COPIES - 1) * n_embd)).reshape(-1, COPIES, n_embd)
        others = g.apply(AS_LONG, g.linear_by_head(x[:, 1:], g.weight(self.gather.name)), x[:, :1])
        return sum((others[:, i] for i in range(COPIES - 1)), x[:, 0]) * (1 / COPIES)
