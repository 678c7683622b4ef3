"""Dense feed-forward blocks."""

from kvengine._blocks.basic import Activation, Apply, Linear
from kvengine._blocks.block import Block, Chain, Name
from kvengine._graph.builder import Graph, Tensor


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


class MLP(Chain):
    """Up, an activation, and down. `hf` names the two projections."""

    def __init__(
        self,
        at: Name,
        n_embd: int,
        n_ff: int,
        activation: Activation,
        *,
        hf: tuple[str, str] = ("up_proj", "down_proj"),
        bias: bool = False,
    ) -> None:
        super().__init__(
            Linear(at("ffn_up", hf[0]), n_embd, n_ff, bias=bias),
            Apply(activation),
            Linear(at("ffn_down", hf[1]), n_ff, n_embd, bias=bias),
        )
