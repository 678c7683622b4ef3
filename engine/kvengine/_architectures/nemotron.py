"""Nemotron-H: a layer is Mamba-2, unrotated attention or a feed-forward block, so some layers remember nothing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    MLP,
    NO_STEP_LIMIT,
    Block,
    Codec,
    Decoder,
    Format,
    Graph,
    HParams,
    HybridParams,
    ModelError,
    Name,
    Residual,
    SelfAttention,
    Source,
    WideMamba2Params,
    amend,
    hparam,
    register,
)

_WIDTHS = "feed_forward_length"  # a list by layer, with 0 for the mixers
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-"}


def _hf_pattern(file: Source) -> str:
    kinds = file.values.get("layers_block_type") or file.values.get("layer_types")
    pattern = "".join(_LETTERS.get(kind, "?") for kind in kinds) if kinds else file.values["hybrid_override_pattern"]
    if not isinstance(pattern, str) or set(pattern) - set("M*-"):
        raise ModelError("only Mamba, attention and dense feed-forward layers are implemented")
    return pattern


def _hf_layers(letter: str) -> Codec:
    return Codec(lambda file: [i for i, kind in enumerate(_hf_pattern(file)) if kind == letter])


@dataclass(frozen=True)
class NemotronHParams(HybridParams, WideMamba2Params):
    n_layer: int = amend(
        HParams,
        "n_layer",
        4,
        hf=Codec(lambda file: len(_hf_pattern(file)), lambda hp: {"num_hidden_layers": hp.n_layer}),
    )
    eps: float = amend(HParams, "eps", hf="layer_norm_epsilon")
    head_dim: int = amend(HybridParams, "head_dim", hf=("head_dim", "attention_head_dim"))
    attention_layers: tuple[int, ...] = amend(HybridParams, "attention_layers", hf=_hf_layers("*"), draws=((0, 3),))
    mlp_layers: tuple[int, ...] = hparam(
        (2,),
        gguf=Codec(
            lambda file: [i for i, width in enumerate(file.values[_WIDTHS]) if width],
            lambda hp: {_WIDTHS: [hp.n_ff * (i in hp.mlp_layers) for i in range(hp.n_layer)]},
        ),
        hf=_hf_layers("-"),
        low=0,
    )
    n_ff: int = hparam(
        96, gguf=Codec(lambda file: max(file.values[_WIDTHS]) or None), hf="intermediate_size", absent=96
    )
    d_conv: int = amend(WideMamba2Params, "d_conv", hf=("conv_kernel", "mamba_d_conv"))
    d_state: int = amend(WideMamba2Params, "d_state", hf="ssm_state_size")
    n_group: int = amend(WideMamba2Params, "n_group", hf=("n_groups", "mamba_n_groups"))
    n_ssm_head: int = amend(WideMamba2Params, "n_ssm_head", hf="mamba_num_heads")

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        free = tuple(i for i in values["mlp_layers"] if i < values["n_layer"] and i not in values["attention_layers"])
        return super().following(values, given) | {"mlp_layers": free}

    def check(self) -> None:
        super().check()
        self.require_layers("mlp_layers")
        if both := set(self.mlp_layers) & set(self.attention_layers):
            raise ModelError(f"layer {min(both)} is in both attention_layers and mlp_layers")

    def letter(self, layer: int) -> str:
        return "*" if layer in self.attention_layers else "-" if layer in self.mlp_layers else "M"


@register
class NemotronH(Decoder[NemotronHParams]):
    name = "nemotron_h"
    hf_type = "nemotron_h"
    hf_class = "NemotronHForCausalLM"
    hf_embedding = "backbone.embeddings"
    hf_layers = "backbone.layers"
    hf_norm = "backbone.norm_f"
    hparams = NemotronHParams

    def layer(self, hp: NemotronHParams, at: Name) -> Block:
        return Residual(self.norm(hp, at("attn_norm", "norm")), self._mixer(hp, at(hf="mixer")))

    def _mixer(self, hp: NemotronHParams, at: Name) -> Block:
        if at.layer in hp.attention_layers:
            return SelfAttention(at, hp, rope=None)
        return MLP(at, hp.n_embd, hp.n_ff, Graph.relu_squared) if at.layer in hp.mlp_layers else hp.mamba2(at)

    def implied_keys(self, hp: NemotronHParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {
            "hybrid_override_pattern": "".join(map(hp.letter, range(hp.n_layer))),
            "mlp_hidden_act": "relu2",
            "mamba_hidden_act": "silu",
            "use_conv_bias": True,
            **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False),
        }

    def courtesy_keys(self, hp: NemotronHParams, format: Format) -> Mapping[str, Any]:
        return {"attention.layer_norm_epsilon": hp.eps} if format == "gguf" else NO_STEP_LIMIT
