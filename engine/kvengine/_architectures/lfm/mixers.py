"""What a layer of an LFM remembers with: a gated convolution, or attention."""

from typing import Any

from kvengine.ext import Block, CausalConv, Graph, Linear, Name, RMSNorm, Rope, SelfAttention, Tensor, Window

from .params import LfmParams


class ShortConv(Block):
    def __init__(self, at: Name, hp: LfmParams) -> None:
        self.project = Linear(at("in_proj", "in_proj"), hp.n_embd, 3 * hp.n_embd)
        self.conv = CausalConv(at("conv", "conv"), hp.n_embd, hp.d_conv, bias=False)
        self.out = Linear(at("out_proj", "out_proj"), hp.n_embd, hp.n_embd)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        before, after, x = g.split(self.project(g, x), *[x.shape[-1]] * 3)
        return self.out(g, after * self.conv(g, before * x))


class LfmAttention(SelfAttention):
    def __init__(self, at: Name, hp: LfmParams, rope: Rope, window: int, *, gated: bool = False, **hf: Any) -> None:
        def norm(at: Name) -> Block:
            return RMSNorm(at, hp.head_dim, hp.eps)

        super().__init__(at, hp, rope=rope, window=Window(window) if window else None, head_norm=norm, **hf)
        self.gate = Linear(at("attn_gate", "g_proj"), hp.n_embd, hp.n_head) if gated else None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads = self.attended(g, *self.heads(g, x))
        if self.gate:
            heads = heads * g.sigmoid(self.gate(g, x)).reshape(-1, self.counts[0], 1)
        return self.output(g, heads)
