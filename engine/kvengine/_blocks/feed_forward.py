"""Feed-forward blocks: dense, and a mixture of experts."""

from typing import Any

import numpy as np

from kvengine._backends.base import Array
from kvengine._blocks.basic import Activation, Linear
from kvengine._blocks.block import Block, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._graph.ops import Op
from kvengine._spec.weights import Role


class GatedMLP(Block):
    """`hf` names the gate, up and down projections. `suffix` follows their GGUF names."""

    def __init__(
        self,
        at: Name,
        n_embd: int,
        n_ff: int,
        activation: Activation = Graph.silu,
        *,
        hf: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        suffix: str = "",
    ) -> None:
        self.gate = Linear(at(f"ffn_gate{suffix}", hf[0]), n_embd, n_ff)
        self.up = Linear(at(f"ffn_up{suffix}", hf[1]), n_embd, n_ff)
        self.down = Linear(at(f"ffn_down{suffix}", hf[2]), n_ff, n_embd)
        self.activation = activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self.down(g, self.activation(g, self.gate(g, x)) * self.up(g, x))


def _route(xp: Any, out: Array, scores: Array, *, n_used: int) -> None:
    """A softmax over each token's best `n_used` experts, and zero for the rest."""
    xp.exp(scores - scores.max(axis=-1, keepdims=True), out=out)
    if n_used < scores.shape[-1]:
        out *= scores >= xp.sort(scores, axis=-1)[:, -n_used, None]
    out /= out.sum(axis=-1, keepdims=True)


def _route_margin(scores: Array, *, n_used: int) -> Array:
    if n_used == scores.shape[-1]:
        return np.full(len(scores), np.inf)
    ranked = np.sort(scores, axis=-1)
    return (ranked[:, -n_used] - ranked[:, -n_used - 1]) / np.sqrt(np.mean(scores**2))


def _mix_experts(xp: Any, out: Array, hidden: Array, down: Array) -> None:
    xp.copyto(out, xp.matmul(hidden.transpose(1, 0, 2), down.transpose(0, 2, 1)).sum(axis=0))


ROUTE = Op("route", _route, margin=_route_margin)
MIX_EXPERTS = Op("mix_experts", _mix_experts, lambda hidden, down: (hidden[0], down[1]))


class Experts(Block):
    """Gated experts, all computed and then weighed. `hf` names the router, gate, up and down tensors in full."""

    def __init__(
        self, at: Name, n_embd: int, n_ff: int, n_expert: int, n_used: int, *, hf: tuple[str, str, str, str]
    ) -> None:
        self.router = at("ffn_gate_inp.weight", hf[0]).declare((n_expert, n_embd), Role.PROJECTION)
        self.gate = at("ffn_gate_exps.weight", hf[1]).declare((n_expert, n_ff, n_embd), Role.PROJECTION, hf_axis=1)
        self.up = at("ffn_up_exps.weight", hf[2]).declare((n_expert, n_ff, n_embd), Role.PROJECTION, hf_axis=1)
        self.down = at("ffn_down_exps.weight", hf[3]).declare((n_expert, n_embd, n_ff), Role.PROJECTION)
        self.n_used = n_used

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_expert, n_ff, n_embd = self.gate.shape
        shares = g.apply(ROUTE, g.linear(x, g.weight(self.router.name)), n_used=self.n_used)
        gate, up = (g.linear(x, g.weight(w.name).reshape(n_expert * n_ff, n_embd)) for w in (self.gate, self.up))
        hidden = (g.silu(gate) * up).reshape(-1, n_expert, n_ff) * shares.reshape(-1, n_expert, 1)
        return g.apply(MIX_EXPERTS, hidden, g.weight(self.down.name))
