"""GPT-2: a learned table of positions is added to the embedding. Keys are not rotated, and positions are limited."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvengine.ext import (
    MLP,
    TRANSPOSED,
    Block,
    Chain,
    ClassicDecoder,
    ClassicParams,
    Format,
    Graph,
    MemorySpec,
    Name,
    Residual,
    Role,
    SelfAttention,
    Tensor,
    Weight,
    amend,
    register,
)


@dataclass(frozen=True)
class Gpt2Params(ClassicParams):
    n_embd: int = amend(ClassicParams, "n_embd", hf=("n_embd", "hidden_size"))
    n_layer: int = amend(ClassicParams, "n_layer", hf=("n_layer", "num_hidden_layers"))
    n_head: int = amend(ClassicParams, "n_head", hf=("n_head", "num_attention_heads"))
    n_ff: int = amend(ClassicParams, "n_ff", hf="n_inner")
    n_ctx_train: int = amend(ClassicParams, "n_ctx_train", 1024, hf="n_positions", absent=1024, draws=(64,))
    tied: bool = amend(ClassicParams, "tied", True)


class _Positions(Block):
    def __init__(self, hp: Gpt2Params) -> None:
        self.table = Name("position_embd", "wpe").weight.declare((hp.n_ctx_train, hp.n_embd), Role.EMBEDDING)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return x + g.rows(g.weight(self.table.name), g.positions())


@register
class Gpt2(ClassicDecoder[Gpt2Params]):
    name = "gpt2"
    hf_type = "gpt2"
    hf_class = "GPT2LMHeadModel"
    hf_embedding = "wte"
    hf_layers = "h"
    hf_norm = "ln_f"
    hparams = Gpt2Params

    def trunk(self, hp: Gpt2Params, places: Sequence[Name]) -> Block:
        return Chain(_Positions(hp), super().trunk(hp, places))

    def layer(self, hp: Gpt2Params, at: Name) -> Block:
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "ln_1")),
                SelfAttention(
                    at(hf="attn"), hp, rope=None, bias=True, output_bias=True, fused="c_attn", hf_output="c_proj"
                ),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "ln_2")),
                MLP(at(hf="mlp"), hp.n_embd, hp.n_ff, Graph.gelu, hf=("c_fc", "c_proj"), bias=True),
            ),
        )

    def load_tensors(self, hp: Gpt2Params) -> Iterable[Weight]:
        for weight in super().load_tensors(hp):
            is_conv1d = weight.layer is not None and weight.role is Role.PROJECTION
            yield replace(weight, transform=TRANSPOSED) if is_conv1d else weight

    def create_memory(self, hp: Gpt2Params) -> MemorySpec:
        return replace(super().create_memory(hp), n_positions=hp.n_ctx_train)

    def implied_keys(self, hp: Gpt2Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}

    def courtesy_keys(self, hp: Gpt2Params, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"n_ctx": hp.n_ctx_train}
