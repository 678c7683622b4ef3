"""What follows each of Gemma 4's layers: an embedding of the token for that layer, if there is one, and a scale."""

import math
from collections.abc import Sequence

from kvengine.ext import Block, Chain, Graph, Linear, Name, RMSNorm, Role, Tensor

from .params import Gemma4Params


class _LayerEmbeddings(Block):
    """(tokens, layers, width), from a table and from the usual embedding."""

    def __init__(self, hp: Gemma4Params) -> None:
        self.shape = n_layer, width = hp.n_layer, hp.n_embd_by_layer
        self.table = Name("per_layer_token_embd", "model.embed_tokens_per_layer").weight.declare(
            (hp.n_vocab, n_layer * width), Role.EMBEDDING, gain=width**-0.5
        )
        self.project = Linear(
            Name("per_layer_model_proj", "model.per_layer_model_projection"), hp.n_embd, n_layer * width
        )
        self.norm = RMSNorm(Name("per_layer_proj_norm", "model.per_layer_projection_norm"), width, hp.eps)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        projected = self.norm(g, (self.project(g, x) * x.shape[-1] ** -0.5).reshape(-1, *self.shape))
        looked_up = g.rows(g.weight(self.table.name), g.tokens()).reshape(-1, *self.shape) * math.sqrt(self.shape[1])
        return (projected + looked_up) * math.sqrt(0.5)


class Trunk(Block):
    def __init__(self, hp: Gemma4Params, places: Sequence[Name], layers: Sequence[Block]) -> None:
        width = hp.n_embd_by_layer
        self.layers = layers
        self.scales = [at("layer_output_scale.weight", "layer_scalar").declare((1,), Role.NORM) for at in places]
        self.embeddings = _LayerEmbeddings(hp) if width else None
        self.gates = [Linear(at("inp_gate", "per_layer_input_gate"), hp.n_embd, width) for at in places if width]
        self.widen = [
            Chain(
                Linear(at("proj", "per_layer_projection"), width, hp.n_embd),
                RMSNorm(at("post_norm", "post_per_layer_input_norm"), hp.n_embd, hp.eps, gain=0.25),
            )
            for at in places
            if width
        ]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        embeddings = self.embeddings(g, x) if self.embeddings else None
        for i in g.layers():
            x = self.layers[i](g, x)
            if embeddings is not None:
                x = x + self.widen[i](g, g.gelu(self.gates[i](g, x)) * embeddings[:, i])
            x = x * g.weight(self.scales[i].name)
        return x
