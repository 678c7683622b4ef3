"""Mamba and Mamba-2: no attention. Each layer remembers a short convolution window and a decaying state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvengine.ext import (
    NO_STEP_LIMIT,
    Block,
    Decoder,
    Format,
    HParams,
    Mamba2Params,
    MambaMixer,
    MambaParams,
    Name,
    Residual,
    amend,
    dt_rank_under,
    register,
)


@dataclass(frozen=True)
class PureMambaParams(MambaParams):
    eps: float = amend(HParams, "eps", hf="layer_norm_epsilon")
    d_conv: int = amend(MambaParams, "d_conv", hf="conv_kernel")
    d_state: int = amend(MambaParams, "d_state", hf="state_size")
    dt_rank: int = amend(MambaParams, "dt_rank", hf=dt_rank_under("time_step_rank"))


@dataclass(frozen=True)
class PureMamba2Params(Mamba2Params):
    eps: float = amend(HParams, "eps", hf="layer_norm_epsilon")
    d_conv: int = amend(Mamba2Params, "d_conv", hf="conv_kernel")
    d_state: int = amend(Mamba2Params, "d_state", hf="state_size")
    n_group: int = amend(Mamba2Params, "n_group", hf="n_groups")
    n_ssm_head: int = amend(Mamba2Params, "n_ssm_head", hf="num_heads")

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        return super().following(values, given) | {"eps": 1e-5}  # mlx-lm fixes it at this in the layers' first norm


P = TypeVar("P", PureMambaParams, PureMamba2Params)


class _Backbone(Decoder[P]):
    hf_embedding = "backbone.embeddings"
    hf_layers = "backbone.layers"
    hf_norm = "backbone.norm_f"

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"ssm.inner_size": hp.d_inner, "feed_forward_length": 0, "ssm.dt_b_c_rms": False}
        return {
            "expand": 2,
            "intermediate_size": hp.d_inner,
            "hidden_act": "silu",
            "use_bias": False,
            "use_conv_bias": True,
        }


@register
class Mamba(_Backbone[PureMambaParams]):
    name = "mamba"
    hf_type = "mamba"
    hf_class = "MambaForCausalLM"
    hparams = PureMambaParams

    def layer(self, hp: PureMambaParams, at: Name) -> Block:
        return Residual(self.norm(hp, at("attn_norm", "norm")), MambaMixer(at(hf="mixer"), hp))

    def courtesy_keys(self, hp: PureMambaParams, format: Format) -> Mapping[str, Any]:
        return {"attention.head_count": 0} if format == "gguf" else {}


@register
class Mamba2(_Backbone[PureMamba2Params]):
    name = "mamba2"
    hf_type = "mamba2"
    hf_class = "Mamba2ForCausalLM"
    hparams = PureMamba2Params

    def layer(self, hp: PureMamba2Params, at: Name) -> Block:
        return Residual(self.norm(hp, at("attn_norm", "norm")), hp.mamba2(at(hf="mixer")))

    def courtesy_keys(self, hp: PureMamba2Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"attention.head_count": hp.n_ssm_head}  # some llama.cpp builds read the number of heads here
        return {"head_dim": hp.d_inner // hp.n_ssm_head, "time_step_rank": hp.n_ssm_head, **NO_STEP_LIMIT}
