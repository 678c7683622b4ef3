"""RWKV-7's recurrent mixer."""

from dataclasses import replace
from typing import Any

from kvengine.ext import (
    OUTPUT_GAIN,
    Apply,
    Array,
    Block,
    Chain,
    Graph,
    LayerNorm,
    Linear,
    Name,
    Recurrence,
    Role,
    StateSpec,
    Tensor,
    Weight,
    fused,
)

from .params import Rwkv7Params

_GROUP_EPS = 64e-5


@fused
def _rewritten(xp: Any, state: Array, decay: Array, held: Array, new: Array, v: Array, k: Array) -> Array:
    return state * decay - held * new + v * k


def _wkv_step(
    xp: Any, state: Array, r: Array, decay: Array, k: Array, v: Array, old: Array, new: Array
) -> tuple[Array, Array]:
    """The state is (sequences, heads, values, keys). What it holds under the key `old` is partly erased."""
    held = xp.matmul(state, old[..., None])
    state = _rewritten(xp, state, decay[:, :, None], held, new[:, :, None], v[..., None], k[:, :, None])
    return state, xp.matmul(state, r[..., None])[..., 0]


WKV = Recurrence("wkv", _wkv_step)
PREVIOUS = Recurrence("previous", lambda xp, last, x: (x.copy(), last))


class _LowRank(Block):
    """`bias` is the role and the gain of the bias, if there is one."""

    def __init__(
        self, at: Name, letter: str, n_embd: int, rank: int, between: Block, bias: tuple[Role, float] | None
    ) -> None:
        hf = f"{letter}_lora.lora"
        self.matrices = Chain(
            Linear(at(f"time_mix_{letter}1", f"{hf}.0"), n_embd, rank),
            between,
            Linear(at(f"time_mix_{letter}2", f"{hf}.2"), rank, n_embd),
        )
        self.bias = bias and at(f"time_mix_{letter}0.weight", f"{hf}.2.bias").declare((n_embd,), bias[0], gain=bias[1])

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = self.matrices(g, x)
        return x + g.weight(self.bias.name) if self.bias else x


class TimeMix(Block):
    """Takes the normed input beside the first layer's values, and returns the output beside those values."""

    def __init__(self, at: Name, hp: Rwkv7Params) -> None:
        n_embd = hp.n_embd
        self.heads = (n_embd // hp.head_dim, hp.head_dim)
        self.blends = at("time_mix_lerp_fused.weight", "x_{}").declare(
            (6, 1, 1, n_embd), Role.NORM, gain=0.5, hf_parts="rwkvag"
        )
        # With a full gain, the norm of each head would magnify rounding wherever a reading happens to be near zero.
        self.r = Linear(at("time_mix_receptance", "r_proj"), n_embd, n_embd, gain=1 / 64)
        self.k = Linear(at("time_mix_key", "k_proj"), n_embd, n_embd)
        self.v = Linear(at("time_mix_value", "v_proj"), n_embd, n_embd)
        slow_to_forget = (Role.NORM, -3.0)
        self.decay = _LowRank(at, "w", n_embd, hp.decay_rank, Apply(Graph.tanh), slow_to_forget)
        self.rate = _LowRank(at, "a", n_embd, hp.rate_rank, Chain(), (Role.BIAS, 1.0))
        self.gate = _LowRank(at, "g", n_embd, hp.gate_rank, Apply(Graph.sigmoid), None)
        carry = _LowRank(at, "v", n_embd, hp.value_rank if at.layer else hp.rate_rank, Chain(), (Role.BIAS, 1.0))
        self.carry = carry if at.layer else None
        self.unused = [] if at.layer else [replace(weight, hf=None, unused=True) for weight in carry.declared(Weight)]
        self.k_k = at("time_mix_k_k.weight", "k_k").declare((n_embd,), Role.NORM)
        self.k_a = at("time_mix_k_a.weight", "k_a").declare((n_embd,), Role.NORM)
        self.r_k = at("time_mix_r_k.weight", "r_k").declare((n_embd,), Role.BIAS, gain=32, hf_shape=self.heads)
        self.norm = LayerNorm(at("time_mix_ln", "g_norm"), n_embd, _GROUP_EPS, n_group=self.heads[0])
        self.out = Linear(at("time_mix_output", "o_proj"), n_embd, n_embd, gain=OUTPUT_GAIN)
        self.states = (
            StateSpec(at.layer, "time_shift", (n_embd,)),
            StateSpec(at.layer, "wkv", (*self.heads, hp.head_dim)),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        layer, (n_embd,) = self.states[0].layer, self.states[0].shape
        x, v_first = g.split(x, n_embd, n_embd)
        change = g.recur(layer, "time_shift", PREVIOUS, x) - x
        x, change = x.reshape(-1, 1, n_embd), change.reshape(-1, 1, n_embd)
        blended = x + change * g.weight(self.blends.name).reshape(6, n_embd)
        xr, xw, xk, xv, xa, xg = (blended[:, i] for i in range(6))
        r, k, v = self.r(g, xr), self.k(g, xk), self.v(g, xv)
        if self.carry:
            v = v + (v_first - v) * g.sigmoid(self.carry(g, xv))
        decay = g.exp(g.sigmoid(self.decay(g, xw)) * -0.606531)
        rate = g.sigmoid(self.rate(g, xa))
        old = g.unit_length((k * g.weight(self.k_k.name)).reshape(-1, *self.heads), 1e-24)
        k = k + k * (rate - 1) * g.weight(self.k_a.name)
        r, decay, k, values, rate = (part.reshape(-1, *self.heads) for part in (r, decay, k, v, rate))
        y = self.norm(g, g.recur(layer, "wkv", WKV, r, decay, k, values, old, old * rate).reshape(-1, n_embd))
        bonus = values * g.sum(r * k * g.weight(self.r_k.name).reshape(*self.heads))
        y = self.out(g, (y + bonus.reshape(-1, n_embd)) * self.gate(g, xg))
        return g.concat(y, v_first if self.carry else v)
