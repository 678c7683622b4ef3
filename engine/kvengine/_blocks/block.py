"""The base of all blocks, and the ways to combine them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from kvengine._backends.base import Shape
from kvengine._graph.builder import Graph, Tensor
from kvengine._spec.weights import Role, Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Name:
    """A place in the model, in both spellings. Calling it goes one level down."""

    gguf: str = ""
    hf: str = ""
    layer: int = -1

    def __call__(self, gguf: str = "", hf: str = "") -> "Name":
        return Name(".".join(filter(None, (self.gguf, gguf))), ".".join(filter(None, (self.hf, hf))), self.layer)

    def declare(self, shape: Shape, role: Role, **details: Any) -> Weight:
        return Weight(self.gguf, shape, role, self.hf, **details)

    @property
    def weight(self) -> "Name":
        return self("weight", "weight")

    @property
    def bias(self) -> "Name":
        return self("bias", "bias")


class Block(ABC):
    """Keep weights, memory specs and other blocks as attributes, or in lists: `declared` finds them there."""

    @abstractmethod
    def __call__(self, g: Graph, x: Tensor) -> Tensor: ...

    def declared(self, kind: type[T]) -> Iterator[T]:
        for value in vars(self).values():
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, kind):
                    yield item
                elif isinstance(item, Block):
                    yield from item.declared(kind)


class Chain(Block):
    """One block after another."""

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(g, x)
        return x


class Residual(Chain):
    """The input plus the chain's output."""

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return x + super().__call__(g, x)


class Sum(Block):
    """Blocks side by side on one input."""

    def __init__(self, first: Block, *others: Block) -> None:
        self.first = first
        self.others = others

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return sum((block(g, x) for block in self.others), self.first(g, x))
