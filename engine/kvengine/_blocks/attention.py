"""Self-attention with grouped queries, and its hyperparameters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kvengine._backends.base import HostArray
from kvengine._blocks.basic import AS_IS, Linear
from kvengine._blocks.block import Block, Chain, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Codec, HParams, hparam
from kvengine._spec.memory import AttentionSpec, Rope, Window
from kvengine._spec.weights import Role, Transform

OUTPUT_GAIN = 2.0
"""On the output of a block with memory, so that in a tiny model the past weighs more than the current token."""


@dataclass(frozen=True)
class AttentionParams(HParams):
    heads_fill_width: ClassVar[bool] = False
    """Whether `n_head * head_dim` must be `n_embd`. In a tiny model, the one that is not given then follows."""

    n_head: int = hparam(4, gguf="attention.head_count", hf="num_attention_heads", high=4096)
    n_head_kv: int = hparam(
        2, gguf="attention.head_count_kv", hf="num_key_value_heads", absent=lambda hp: hp["n_head"], draws=(1, 4)
    )
    head_dim: int = hparam(
        16,
        gguf=Codec(
            lambda file: file.values["attention.key_length"],
            lambda hp: {"attention.key_length": hp.head_dim, "attention.value_length": hp.head_dim},
        ),
        hf="head_dim",
        absent=lambda hp: hp["n_embd"] // hp["n_head"],
        high=2048,
        draws=(32, 64),
    )

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        derived = super().following(values, given)
        if cls.heads_fill_width and "n_embd" in given:
            derived["head_dim"] = max(1, values["n_embd"] // values["n_head"])
        elif cls.heads_fill_width:
            derived["n_embd"] = values["n_head"] * values["head_dim"]
        return derived

    def check(self) -> None:
        super().check()
        self.require_multiple("n_head", "n_head_kv")
        if self.heads_fill_width:
            self.require("n_embd", self.n_head * self.head_dim, "in this architecture it is n_head times head_dim")
        self.require_multiple("head_dim", 2)


def _regrouped(*groups: int) -> Callable[[HostArray], HostArray]:
    return lambda rows: rows.reshape(*groups, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def paired_in_gguf(n_head: int) -> Transform:
    """For queries and keys whose rotated pairs are neighbours in GGUF, and half a head apart in Hugging Face."""
    return Transform(_regrouped(n_head, -1, 2), _regrouped(n_head, 2, -1))


def fused_by_head(n_head: int) -> Transform:
    """For one projection to queries, keys and values, which Hugging Face orders by head first."""
    return Transform(_regrouped(1, 3, n_head, -1), _regrouped(1, n_head, 3, -1))


class SelfAttention(Block):
    """`head_norm(at)` makes the norm of each query and key head. `repaired` applies `paired_in_gguf`.

    `fused` is the Hugging Face name of one projection that stands for all three, with `fused_order` as its transform.
    """

    def __init__(
        self,
        at: Name,
        hp: AttentionParams,
        *,
        rope: Rope | None,
        window: Window | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        slopes: tuple[float, ...] | None = None,
        sinks: bool = False,
        head_norm: Callable[[Name], Block] = lambda at: Chain(),
        repaired: bool = False,
        bias: bool = False,
        output_bias: bool = False,
        fused: str | None = None,
        fused_order: Transform = AS_IS,
        hf_norm: str = "norm",
        hf_output: str = "o_proj",
    ) -> None:
        d = hp.head_dim
        self.counts = (hp.n_head, hp.n_head_kv, hp.n_head_kv)
        if fused:
            self.projections = [
                Linear(at("attn_qkv", fused), hp.n_embd, sum(self.counts) * d, bias=bias, transform=fused_order)
            ]
        else:
            orders = [*(paired_in_gguf(n) if repaired else AS_IS for n in self.counts[:2]), AS_IS]
            self.projections = [
                Linear(at(f"attn_{name}", f"{name}_proj"), hp.n_embd, n * d, bias=bias, transform=order)
                for name, n, order in zip("qkv", self.counts, orders, strict=True)
            ]
        self.q_norm = head_norm(at("attn_q_norm", f"q_{hf_norm}"))
        self.k_norm = head_norm(at("attn_k_norm", f"k_{hf_norm}"))
        self.sinks = at("attn_sinks.weight", "sinks").declare((hp.n_head,), Role.BIAS, gain=4) if sinks else None
        self.out = Linear(at("attn_output", hf_output), hp.n_head * d, hp.n_embd, bias=output_bias, gain=OUTPUT_GAIN)
        self.spec = AttentionSpec(at.layer, hp.n_head_kv, d, d, scale or d**-0.5, rope, window, softcap, slopes)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self.output(g, self.attended(g, *self.heads(g, x)))

    def heads(self, g: Graph, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (tokens, heads, width)."""
        d = self.spec.key_width
        parts = [project(g, x) for project in self.projections]
        if len(parts) == 1:
            parts = g.split(parts[0], *(n * d for n in self.counts))
        q, k, v = (part.reshape(-1, n, d) for part, n in zip(parts, self.counts, strict=True))
        return self.q_norm(g, q), self.k_norm(g, k), v

    def attended(self, g: Graph, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        rope = self.spec.rope
        if rope and rope.gain != 1:
            width = 2 * len(rope.frequencies)
            q = q * rope.gain if width == q.shape[-1] else g.concat(q[..., :width] * rope.gain, q[..., width:])
        return g.attend(self.spec.layer, q, k, v, g.weight(self.sinks.name) if self.sinks else None)

    def output(self, g: Graph, heads: Tensor) -> Tensor:
        return self.out(g, heads.reshape(-1, self.counts[0] * self.spec.value_width))
