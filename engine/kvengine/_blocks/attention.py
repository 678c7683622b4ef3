"""Self-attention with grouped queries, and its hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass

from kvengine._backends.base import HostArray
from kvengine._blocks.basic import AS_IS, Linear
from kvengine._blocks.block import Block, Chain, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Codec, HParams, hparam
from kvengine._spec.memory import AttentionSpec, Rope, Window
from kvengine._spec.weights import Transform

OUTPUT_GAIN = 2.0
"""On the output of a block with memory, so that in a tiny model the past weighs more than the current token."""


@dataclass(frozen=True)
class AttentionParams(HParams):
    n_head: int = hparam(4, gguf="attention.head_count", hf="num_attention_heads")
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
        draws=(32, 64),
    )

    def check(self) -> None:
        super().check()
        self.require_multiple("n_head", "n_head_kv")
        self.require_multiple("head_dim", 2)


def paired_in_gguf(n_head: int) -> Transform:
    """For queries and keys whose rotated pairs are neighbours in GGUF, and half a head apart in Hugging Face."""

    def regroup(rows: HostArray, *groups: int) -> HostArray:
        return rows.reshape(n_head, *groups, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    return Transform(lambda rows: regroup(rows, -1, 2), lambda rows: regroup(rows, 2, -1))


class SelfAttention(Block):
    """`head_norm(at)` makes the norm of each query and key head. `repaired` applies `paired_in_gguf`."""

    def __init__(
        self,
        at: Name,
        hp: AttentionParams,
        *,
        rope: Rope | None,
        window: Window | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        head_norm: Callable[[Name], Block] = lambda at: Chain(),
        repaired: bool = False,
    ) -> None:
        d, n_q, n_kv = hp.head_dim, hp.n_head, hp.n_head_kv
        self.q = Linear(
            at("attn_q", "q_proj"), hp.n_embd, n_q * d, transform=paired_in_gguf(n_q) if repaired else AS_IS
        )
        self.k = Linear(
            at("attn_k", "k_proj"), hp.n_embd, n_kv * d, transform=paired_in_gguf(n_kv) if repaired else AS_IS
        )
        self.v = Linear(at("attn_v", "v_proj"), hp.n_embd, n_kv * d)
        self.q_norm = head_norm(at("attn_q_norm", "q_norm"))
        self.k_norm = head_norm(at("attn_k_norm", "k_norm"))
        self.out = Linear(at("attn_output", "o_proj"), n_q * d, hp.n_embd, gain=OUTPUT_GAIN)
        self.spec = AttentionSpec(at.layer, n_kv, d, d, scale or d**-0.5, rope, window, softcap)
        self.n_head = n_q

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        n_kv, d = self.spec.n_head_kv, self.spec.key_width
        q = self.q_norm(g, self.q(g, x).reshape(-1, self.n_head, d))
        k = self.k_norm(g, self.k(g, x).reshape(-1, n_kv, d))
        v = self.v(g, x).reshape(-1, n_kv, d)
        return self.out(g, g.attend(self.spec.layer, q, k, v).reshape(-1, self.n_head * d))
