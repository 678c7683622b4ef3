"""RWKV-7: each layer remembers its last input twice, and a matrix a head that the delta rule updates."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvengine.ext import (
    Apply,
    Block,
    Chain,
    Decoder,
    Format,
    Graph,
    LayerNorm,
    Linear,
    Name,
    Role,
    StateSpec,
    Tensor,
    register,
)

from .params import Rwkv7Params
from .time_mix import PREVIOUS, TimeMix


class _Layer(Block):
    """The stream is twice as wide as the model: its second half carries the first layer's values to the others."""

    def __init__(self, at: Name, hp: Rwkv7Params) -> None:
        self.first_norm = LayerNorm(at("attn_norm", "attn_norm"), hp.n_embd, hp.eps)
        self.time_mix = TimeMix(at(hf="attn"), hp)
        self.second_norm = LayerNorm(at("attn_norm_2", "ffn_norm"), hp.n_embd, hp.eps)
        self.blend = at("channel_mix_lerp_k.weight", "ffn.x_k").declare((hp.n_embd,), Role.NORM, gain=0.5)
        self.channel_mix = Chain(
            Linear(at("channel_mix_key", "ffn.key"), hp.n_embd, hp.n_ff),
            Apply(Graph.relu_squared),
            Linear(at("channel_mix_value", "ffn.value"), hp.n_ff, hp.n_embd),
        )
        self.state = StateSpec(at.layer, "channel_shift", (hp.n_embd,))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        halves = self.state.shape * 2
        x, v_first = g.split(x, *halves)
        mixed, v_first = g.split(self.time_mix(g, g.concat(self.first_norm(g, x), v_first)), *halves)
        x = x + mixed
        y = self.second_norm(g, x)
        y = y + (g.recur(self.state.layer, "channel_shift", PREVIOUS, y) - y) * g.weight(self.blend.name)
        return g.concat(x + self.channel_mix(g, y), v_first)


@register
class Rwkv7(Decoder[Rwkv7Params]):
    name = "rwkv7"
    hf_type = "rwkv7"
    hf_class = "RWKV7ForCausalLM"
    hf_embedding = "model.embeddings"
    hparams = Rwkv7Params

    def layer(self, hp: Rwkv7Params, at: Name) -> Block:
        return _Layer(at, hp)

    def trunk(self, hp: Rwkv7Params, places: Sequence[Name]) -> Block:
        return Chain(
            self.norm(hp, Name("token_embd_norm", "model.layers.0.pre_norm")),
            Apply(lambda g, x: g.concat(x, x)),
            super().trunk(hp, places),
            Apply(lambda g, x: x[:, : hp.n_embd]),
        )

    def norm(self, hp: Rwkv7Params, at: Name) -> Block:
        return LayerNorm(at, hp.n_embd, hp.eps)

    def courtesy_keys(self, hp: Rwkv7Params, format: Format) -> Mapping[str, Any]:
        return {"attention.head_count": 0} if format == "gguf" else {}
