"""The usual shape of a language model: an embedding, a stack of layers, and an output head."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from kvengine._blocks.basic import RMSNorm
from kvengine._blocks.block import Block, Chain, Name
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.architecture import Architecture
from kvengine._spec.hparams import HParams
from kvengine._spec.memory import AttentionSpec, MemorySpec, StateSpec
from kvengine._spec.weights import Role, Weight

P = TypeVar("P", bound=HParams)


class Decoder(Architecture[P]):
    """Derives weights, memory and graph from the blocks that `layer` returns."""

    hf_embedding: ClassVar[str] = "model.embed_tokens"
    hf_layers: ClassVar[str] = "model.layers"
    hf_norm: ClassVar[str] = "model.norm"
    hf_output: ClassVar[str] = "lm_head"
    gguf_norm: ClassVar[str] = "output_norm"

    @abstractmethod
    def layer(self, hp: P, at: Name) -> Block:
        """Layer number `at.layer`."""

    def trunk(self, hp: P, places: Sequence[Name]) -> Block:
        """All that lies between the embedding and the last norm. `places` has the name of each layer."""
        return _Layers([self.layer(hp, at) for at in places])

    def norm(self, hp: P, at: Name) -> Block:
        return RMSNorm(at, hp.n_embd, hp.eps)

    def embedding_scale(self, hp: P) -> float:
        return 1.0

    def after_logits(self, hp: P) -> Block:
        return Chain()

    def load_tensors(self, hp: P) -> Iterable[Weight]:
        return _stack(self, hp).declared(Weight)

    def create_memory(self, hp: P) -> MemorySpec:
        stack = _stack(self, hp)
        attention, states = tuple(stack.declared(AttentionSpec)), tuple(stack.declared(StateSpec))
        return MemorySpec(attention, states, patch_width=hp.n_embd if stack.takes_images else 0)

    def build_graph(self, g: Graph, hp: P) -> Tensor:
        return _stack(self, hp)(g, g.tokens())


class _Layers(Block):
    def __init__(self, layers: Sequence[Block]) -> None:
        self.layers = layers

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        for i in g.layers():
            x = self.layers[i](g, x)
        return x


class _Stack(Block):
    def __init__(self, model: Decoder[Any], hp: HParams) -> None:
        table = (hp.n_vocab, hp.n_embd)
        self.scale = model.embedding_scale(hp)
        self.embedding = Name("token_embd", model.hf_embedding).weight.declare(
            table, Role.EMBEDDING, gain=1 / self.scale
        )
        self.trunk = model.trunk(hp, [Name(f"blk.{i}", f"{model.hf_layers}.{i}", i) for i in range(hp.n_layer)])
        self.norm = model.norm(hp, Name(model.gguf_norm, model.hf_norm))
        self.output = None if hp.tied else Name("output", model.hf_output).weight.declare(table, Role.PROJECTION)
        self.after_logits = model.after_logits(hp)
        self.takes_images = any(spec.rope and spec.rope.axes for spec in self.trunk.declared(AttentionSpec))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = g.rows(g.weight(self.embedding.name), x)
        if self.scale != 1:
            x = x * self.scale
        if self.takes_images:
            x = g.with_patches(x)
        x = self.norm(g, g.outputs(self.trunk(g, x)))
        return self.after_logits(g, g.linear(x, g.weight((self.output or self.embedding).name)))


_stack = functools.lru_cache(maxsize=64)(_Stack)
