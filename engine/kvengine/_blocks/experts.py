"""A mixture of experts. All are computed and then weighed, which suits tiny models and keeps shapes fixed."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from kvengine._backends.base import Array
from kvengine._backends.fused import fused
from kvengine._blocks.block import Block, Name
from kvengine._errors import ModelError
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.ops import SIGMOID, Op, exp_below
from kvengine._spec.hparams import HParams, hparam
from kvengine._spec.weights import Role

Gating = Literal["softmax of the best", "best of the softmax", "sigmoid"]

EXPERT_BY_EXPERT = ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight")


@dataclass(frozen=True)
class ExpertParams(HParams):
    """A tiny model uses all its experts, because a choice between them flips under rounding."""

    n_expert: int = hparam(2, gguf="expert_count", hf=("num_experts", "num_local_experts"), high=1024)
    n_expert_used: int = hparam(2, gguf="expert_used_count", hf="num_experts_per_tok")

    def check(self) -> None:
        super().check()
        if self.n_expert and not 1 <= self.n_expert_used <= self.n_expert:
            raise ModelError(f"n_expert_used ({self.n_expert_used}) must be from 1 to n_expert ({self.n_expert})")


@fused
def _sigmoid(xp: Any, out: Array, scores: Array) -> None:
    SIGMOID.kernel(xp, out, scores)


def _route(xp: Any, out: Array, scores: Array, *, n_used: int, gating: Gating) -> None:
    """The share of each token's best `n_used` experts, and zero for the rest."""
    if gating == "sigmoid":
        _sigmoid(xp, out, scores)
    else:
        exp_below(xp, out, scores, scores.max(axis=-1, keepdims=True), None)
    if gating == "best of the softmax":
        out /= out.sum(axis=-1, keepdims=True)
    if n_used < scores.shape[-1]:
        out *= scores >= xp.sort(scores, axis=-1)[:, -n_used, None]
    if gating == "softmax of the best":
        out /= out.sum(axis=-1, keepdims=True)


def _route_margin(scores: Array, *, n_used: int, gating: Gating) -> Array:
    if n_used == scores.shape[-1]:
        return np.full(len(scores), np.inf)
    ranked = np.sort(scores, axis=-1)
    return (ranked[:, -n_used] - ranked[:, -n_used - 1]) / np.sqrt(np.mean(scores**2))


def _mix_experts(xp: Any, out: Array, hidden: Array, down: Array) -> None:
    xp.matmul(hidden.transpose(1, 0, 2), down.transpose(0, 2, 1)).sum(axis=0, out=out)


def _balance(xp: Any, out: Array, scores: Array, bias: Array, *, n_used: int) -> None:
    if n_used < scores.shape[-1]:
        biased = scores + bias
        scores = scores * (biased >= xp.sort(biased, axis=-1)[:, -n_used, None])
    xp.divide(scores, scores.sum(axis=-1, keepdims=True), out=out)


def _balance_margin(scores: Array, bias: Array, *, n_used: int) -> Array:
    return _route_margin(scores + bias, n_used=n_used, gating="sigmoid")


BALANCE = Op("balance", _balance, margin=_balance_margin)
ROUTE = Op("route", _route, margin=_route_margin)
MIX_EXPERTS = Op("mix_experts", _mix_experts, lambda hidden, down: (hidden[0], down[1]))


class Experts(Block):
    """Gated experts. `hf` names the router, gate, up and down tensors in full; `{}` stands for an expert's number."""

    def __init__(
        self,
        at: Name,
        n_embd: int,
        n_ff: int,
        n_expert: int,
        n_used: int,
        *,
        hf: tuple[str, str, str, str] = ("gate.weight", *EXPERT_BY_EXPERT),
        gating: Gating = "softmax of the best",
    ) -> None:
        self.router = at("ffn_gate_inp.weight", hf[0]).declare((n_expert, n_embd), Role.PROJECTION)
        self.gate = at("ffn_gate_exps.weight", hf[1]).declare((n_expert, n_ff, n_embd), Role.PROJECTION, hf_axis=1)
        self.up = at("ffn_up_exps.weight", hf[2]).declare((n_expert, n_ff, n_embd), Role.PROJECTION, hf_axis=1)
        self.down = at("ffn_down_exps.weight", hf[3]).declare((n_expert, n_embd, n_ff), Role.PROJECTION)
        if "{}" in hf[1]:
            self.store(hf_parts=range(n_expert))
        self.n_used = n_used
        self.gating = gating

    def store(self, **layout: Any) -> None:
        """Change how Hugging Face lays out the three stacks of matrices. The keywords are fields of `Weight`."""
        self.gate, self.up, self.down = (replace(weight, **layout) for weight in (self.gate, self.up, self.down))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        gate, up = self.widened(g, x)
        return self.mixed(g, g.silu(gate) * up * self.shares(g, g.linear(x, g.weight(self.router.name))))

    def shares(self, g: Graph, scores: Tensor) -> Tensor:
        """(tokens, experts, 1)."""
        return g.apply(ROUTE, scores, n_used=self.n_used, gating=self.gating).reshape(-1, self.gate.shape[0], 1)

    def widened(self, g: Graph, x: Tensor) -> list[Tensor]:
        """The gate and up projections, each (tokens, experts, width)."""
        n_expert, n_ff, n_embd = self.gate.shape
        flat = (g.weight(weight.name).reshape(n_expert * n_ff, n_embd) for weight in (self.gate, self.up))
        return [g.linear(x, weight).reshape(-1, n_expert, n_ff) for weight in flat]

    def mixed(self, g: Graph, hidden: Tensor, down: Tensor | None = None) -> Tensor:
        """The sum over the experts of their down projections, or of another (experts, outputs, inputs) weight."""
        return g.apply(MIX_EXPERTS, hidden, g.weight(self.down.name) if down is None else down)


class BalancedExperts(Experts):
    """A bias on each sigmoid sways which experts are chosen, but not their shares, which add up to one."""

    def __init__(self, at: Name, n_embd: int, n_ff: int, n_expert: int, n_used: int, **names: Any) -> None:
        super().__init__(at, n_embd, n_ff, n_expert, n_used, **names)
        self.bias = at("exp_probs_b.bias", "gate.e_score_correction_bias").declare((n_expert,), Role.BIAS)

    def shares(self, g: Graph, scores: Tensor) -> Tensor:
        shares = g.apply(BALANCE, g.sigmoid(scores), g.weight(self.bias.name), n_used=self.n_used)
        return shares.reshape(-1, self.gate.shape[0], 1)
