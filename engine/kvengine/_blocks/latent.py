"""Latent attention: all heads share one cached vector, which is both key and value but for its tail."""

import math
from dataclasses import dataclass, replace
from typing import Any

from kvengine._blocks.attention import OUTPUT_GAIN, AttentionParams
from kvengine._blocks.basic import TRANSPOSED, Linear, RMSNorm
from kvengine._blocks.block import Block, Chain, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.hparams import Codec, Source, amend, hparam, null_for_zero
from kvengine._spec.memory import AttentionSpec, Rope
from kvengine._spec.weights import Role


def _gguf_unrotated(file: Source) -> Any:
    return file.values["attention.key_length_mla"] - file.values["rope.dimension_count"]


@dataclass(frozen=True)
class LatentParams(AttentionParams):
    """`head_dim` is the tail of a head, which is the part that can be rotated. List it first among the bases."""

    # transformers gives the latent norms this value, whatever the config says.
    eps: float = amend(AttentionParams, "eps", 1e-6)
    head_dim: int = amend(
        AttentionParams, "head_dim", 8, gguf="rope.dimension_count", hf="qk_rope_head_dim", draws=(32,)
    )
    n_head_kv: int = amend(
        AttentionParams,
        "n_head_kv",
        1,
        hf=Codec(lambda file: 1, lambda hp: {"num_key_value_heads": hp.n_head}),
        high=1,
        draws=(),
    )
    unrotated_dim: int = hparam(
        16,
        gguf=Codec(_gguf_unrotated, lambda hp: {"attention.key_length_mla": hp.unrotated_dim + hp.head_dim}),
        hf="qk_nope_head_dim",
    )
    value_dim: int = hparam(16, gguf="attention.value_length_mla", hf="v_head_dim")
    kv_rank: int = hparam(32, gguf="attention.kv_lora_rank", hf="kv_lora_rank", draws=(64,))
    q_rank: int = hparam(32, gguf="attention.q_lora_rank", hf=null_for_zero("q_lora_rank", "q_rank"), absent=0, low=0)

    def gguf_widths(self) -> dict[str, int]:
        return {"attention.key_length": self.kv_rank + self.head_dim, "attention.value_length": self.kv_rank}


class LatentAttention(Block):
    """The projections from the latent vector to each head's key and value are applied to the query and the output.

    `rope` is for the tail alone, and `sharpening` multiplies the whole score.
    """

    def __init__(self, at: Name, hp: LatentParams, *, rope: Rope | None, sharpening: float = 1.0) -> None:
        rank, n_head, q_width = hp.kv_rank, hp.n_head, hp.unrotated_dim + hp.head_dim
        self.hp = hp
        if hp.q_rank:
            self.narrow = Chain(
                Linear(at("attn_q_a", "q_a_proj"), hp.n_embd, hp.q_rank),
                RMSNorm(at("attn_q_a_norm", "q_a_layernorm"), hp.q_rank, hp.eps),
            )
            self.q = Linear(at("attn_q_b", "q_b_proj"), hp.q_rank, n_head * q_width)
        else:
            self.narrow, self.q = Chain(), Linear(at("attn_q", "q_proj"), hp.n_embd, n_head * q_width)
        self.compress = Linear(at("attn_kv_a_mqa", "kv_a_proj_with_mqa"), hp.n_embd, rank + hp.head_dim)
        self.norm = RMSNorm(at("attn_kv_a_norm", "kv_a_layernorm"), rank, hp.eps)
        joined: dict[str, Any] = {"hf_axis": 1, "hf_shape": (n_head * (hp.unrotated_dim + hp.value_dim), rank)}
        self.to_key = at("attn_k_b", "kv_b_proj").weight.declare(
            (n_head, rank, hp.unrotated_dim),
            Role.PROJECTION,
            transform=TRANSPOSED,
            gain=math.sqrt(hp.unrotated_dim / rank),
            **joined,
        )
        self.to_value = at("attn_v_b", "kv_b_proj").weight.declare(
            (n_head, hp.value_dim, rank), Role.PROJECTION, **joined
        )
        self.out = Linear(at("attn_output", "o_proj"), n_head * hp.value_dim, hp.n_embd, gain=OUTPUT_GAIN)
        rope = rope and replace(rope, offset=rank)
        self.spec = AttentionSpec(at.layer, 1, rank + hp.head_dim, rank, sharpening / math.sqrt(q_width), rope)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return self.attended(g, x, self.narrow(g, x))

    def attended(self, g: Graph, x: Tensor, narrowed: Tensor) -> Tensor:
        """`narrowed` is what the queries are projected from."""
        hp = self.hp
        q = self.q(g, narrowed).reshape(-1, hp.n_head, hp.unrotated_dim + hp.head_dim)
        q, q_tail = g.split(q, hp.unrotated_dim, hp.head_dim)
        latent, k_tail = g.split(self.compress(g, x).reshape(-1, 1, self.spec.key_width), hp.kv_rank, hp.head_dim)
        latent = self.norm(g, latent)
        q = g.concat(g.linear_by_head(q, g.weight(self.to_key.name)), q_tail)
        heads = g.linear_by_head(
            g.attend(self.spec.layer, q, g.concat(latent, k_tail), latent), g.weight(self.to_value.name)
        )
        return self.out(g, heads.reshape(-1, hp.n_head * hp.value_dim))
