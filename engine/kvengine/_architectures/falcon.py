"""Falcon-H1: every layer has attention and a Mamba-2 mixer side by side, so both memories serve the same layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from kvengine.ext import (
    Block,
    Chain,
    Codec,
    Decoder,
    Format,
    GatedMLP,
    ModelError,
    Name,
    Residual,
    RMSNorm,
    Role,
    RopeParams,
    SelfAttention,
    Sum,
    Transform,
    Weight,
    WideMamba2Params,
    amend,
    hparam,
    register,
)

T = TypeVar("T", float, tuple[float, ...])


def _multiplier(tiny: T, key: str, absent: T) -> T:
    """A GGUF file has these folded into its weights."""
    return hparam(tiny, gguf=Codec(lambda file: None), hf=key, absent=absent, low=1e-6, high=1e6)


@dataclass(frozen=True)
class FalconH1Params(RopeParams, WideMamba2Params):
    ssm_head_dim: int = amend(WideMamba2Params, "ssm_head_dim", hf="mamba_d_head")
    ssm_norm: bool = hparam(
        True, gguf=Codec(lambda file: "blk.0.ssm_norm.weight" in file.tensors), hf="mamba_rms_norm", absent=False
    )
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    embedding_factor: float = _multiplier(2.0, "embedding_multiplier", 1.0)
    output_factor: float = _multiplier(2.0, "lm_head_multiplier", 1.0)
    # One in a tiny model, because mlx-lm leaves this out of the keys, and the next out of the values.
    key_factor: float = _multiplier(1.0, "key_multiplier", 1.0)
    attention_in_factor: float = _multiplier(1.0, "attention_in_multiplier", 1.0)
    attention_out_factor: float = _multiplier(0.5, "attention_out_multiplier", 1.0)
    ssm_in_factor: float = _multiplier(2.0, "ssm_in_multiplier", 1.0)
    ssm_out_factor: float = _multiplier(0.25, "ssm_out_multiplier", 1.0)
    ssm_factors: tuple[float, ...] = _multiplier((0.5, 0.25, 1.0, 2.0, 4.0), "ssm_multipliers", (1.0,) * 5)
    mlp_factors: tuple[float, ...] = _multiplier((0.5, 0.25), "mlp_multipliers", (1.0,) * 2)

    def check(self) -> None:
        super().check()
        if (len(self.ssm_factors), len(self.mlp_factors)) != (5, 2):
            raise ModelError("ssm_factors must have five numbers, and mlp_factors two")
        if self.tied:
            self.require("output_factor", self.embedding_factor, "tied weights have one factor folded into them")

    def factor(self, stem: str) -> Any:
        """What the rows of a Hugging Face weight are multiplied by, by its GGUF name."""
        if stem == "ssm_in":
            widths = (self.d_inner, self.d_inner, *[self.n_group * self.d_state] * 2, self.n_ssm_head)
            return np.repeat(np.array(self.ssm_factors, np.float32) * self.ssm_in_factor, widths)[:, None]
        return {
            "token_embd": self.embedding_factor,
            "output": self.output_factor,
            "attn_q": self.attention_in_factor,
            "attn_k": self.attention_in_factor * self.key_factor,
            "attn_v": self.attention_in_factor,
            "attn_output": self.attention_out_factor,
            "ssm_out": self.ssm_out_factor,
            "ffn_gate": self.mlp_factors[0],
            "ffn_down": self.mlp_factors[1],
        }.get(stem, 1.0)


def _folded(hp: FalconH1Params, stem: str) -> Transform:
    return Transform(lambda weight: weight / hp.factor(stem), lambda weight: weight * hp.factor(stem))


@register
class FalconH1(Decoder[FalconH1Params]):
    name = "falcon-h1"
    hf_type = "falcon_h1"
    hf_class = "FalconH1ForCausalLM"
    hf_norm = "model.final_layernorm"
    hparams = FalconH1Params

    def layer(self, hp: FalconH1Params, at: Name) -> Block:
        second_norm = RMSNorm(at("ffn_norm", "pre_ff_layernorm"), hp.n_embd, hp.eps)
        second_norm.weight = replace(second_norm.weight, name=at("ffn_norm").gguf)  # GGUF leaves off its ".weight"
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                Sum(
                    SelfAttention(at(hf="self_attn"), hp, rope=hp.rope()), hp.mamba2(at(hf="mamba"), normed=hp.ssm_norm)
                ),
            ),
            Residual(second_norm, GatedMLP(at(hf="feed_forward"), hp.n_embd, hp.n_ff)),
        )

    def load_tensors(self, hp: FalconH1Params) -> Iterable[Weight]:
        for weight in super().load_tensors(hp):
            is_matrix = weight.role in (Role.PROJECTION, Role.EMBEDDING) and "conv1d" not in weight.name
            yield replace(weight, transform=_folded(hp, weight.name.split(".")[-2])) if is_matrix else weight

    def implied_keys(self, hp: FalconH1Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {"mamba_d_ssm": hp.d_inner, "mamba_norm_before_gate": False, "hidden_act": "silu"}
