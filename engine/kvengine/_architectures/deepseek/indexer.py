"""Latent attention over the few tokens that a cheap second attention, the indexer, scores highest."""

from dataclasses import replace

from kvengine.ext import Block, Graph, IndexerSpec, LatentAttention, LayerNorm, Linear, Name, Tensor, Weight

from .params import DeepSeek32Params


class _Indexer(Block):
    """Its scores are only ranked, so the constants that scale them are left out."""

    def __init__(self, at: Name, hp: DeepSeek32Params) -> None:
        self.shape = (hp.n_index_head, hp.index_dim)
        self.q = Linear(at("attn_q_b", "wq_b"), hp.q_rank, hp.n_index_head * hp.index_dim)
        self.k = Linear(at("attn_k", "wk"), hp.n_embd, hp.index_dim)
        self.k_norm = LayerNorm(at("k_norm", "k_norm"), hp.index_dim, 1e-6)
        self.weigh = Linear(at("proj", "weights_proj"), hp.n_embd, hp.n_index_head)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        """The key."""
        return self.k_norm(g, self.k(g, x)).reshape(-1, 1, self.shape[1])

    def select(self, g: Graph, layer: int, x: Tensor, narrowed: Tensor) -> None:
        g.select(layer, self.q(g, narrowed).reshape(-1, *self.shape), self(g, x), self.weigh(g, x))


class IndexedAttention(LatentAttention):
    """A layer without an indexer attends to what the last one chose."""

    def __init__(self, at: Name, hp: DeepSeek32Params) -> None:
        rope = replace(hp.rope(interleaved=True), gain=1.0)
        super().__init__(at, hp, rope=rope, sharpening=hp.sharpening)
        chooser = hp.indexer_of(at.layer)
        index_rope = replace(rope, interleaved=hp.index_interleaved)
        self.spec = replace(self.spec, indexer=IndexerSpec(chooser, hp.index_dim, hp.top_k, index_rope))
        indexer = _Indexer(at("indexer", "indexer"), hp)
        self.indexer = indexer if chooser == at.layer else None
        if not self.indexer:  # older builds of llama.cpp want one in every layer
            self.unused = [replace(weight, hf=None, unused=True) for weight in indexer.declared(Weight)]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        narrowed = self.narrow(g, x)
        if self.indexer:
            self.indexer.select(g, self.spec.layer, x, narrowed)
        return self.attended(g, x, narrowed)
