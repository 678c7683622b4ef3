"""Jamba: Mamba layers with attention in a few. Nothing is rotated, so only the recurrent state knows the order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    EXPERT_BY_EXPERT,
    Block,
    Chain,
    Codec,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    GatedMLP,
    HParams,
    HybridParams,
    MambaMixer,
    MambaParams,
    ModelError,
    Name,
    Residual,
    SelfAttention,
    Source,
    amend,
    hparam,
    register,
)


def _periodic(stem: str, name: str) -> Codec:
    """Hugging Face's spelling of the list of layers `name`: an offset and a period."""
    keys = (f"{stem}_layer_offset", f"{stem}_layer_period")

    def read(file: Source) -> Any:
        dense = stem == "expert" and file.values["num_experts"] == 1
        return (
            [] if dense else list(range(file.values["num_hidden_layers"])[file.values[keys[0]] :: file.values[keys[1]]])
        )

    def write(hp: HParams) -> dict[str, int]:
        first, second = (*getattr(hp, name), hp.n_layer, hp.n_layer)[:2]
        period = second - first if second < hp.n_layer else hp.n_layer + 1
        if first >= period or tuple(range(first, hp.n_layer, period)) != getattr(hp, name):
            raise ModelError(f"in a Hugging Face folder, {name} must repeat with one period from the first layer on")
        return dict(zip(keys, (first, period), strict=True))

    return Codec(read, write)


def _gguf_expert_layers(file: Source) -> Any:
    return [i for i in range(file.values["block_count"]) if f"blk.{i}.ffn_gate_inp.weight" in file.tensors]


@dataclass(frozen=True)
class JambaParams(HybridParams, MambaParams, ExpertParams):
    heads_fill_width = True

    attention_layers: tuple[int, ...] = amend(
        HybridParams, "attention_layers", hf=_periodic("attn", "attention_layers")
    )
    expert_layers: tuple[int, ...] = hparam(
        (0,), gguf=Codec(_gguf_expert_layers), hf=_periodic("expert", "expert_layers"), low=0
    )
    n_ff: int = hparam(32, gguf="feed_forward_length", hf="intermediate_size")

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        dense = {"n_expert_used": 1, "expert_layers": ()} if values["n_expert"] == 1 else {}
        return super().following(values, given) | dense

    def check(self) -> None:
        super().check()
        self.require_layers("expert_layers")


@register
class Jamba(Decoder[JambaParams]):
    name = "jamba"
    hf_type = "jamba"
    hf_class = "JambaForCausalLM"
    hf_norm = "model.final_layernorm"
    hparams = JambaParams

    def layer(self, hp: JambaParams, at: Name) -> Block:
        return Chain(
            Residual(self.norm(hp, at("attn_norm", "input_layernorm")), self._mixer(hp, at)),
            Residual(self.norm(hp, at("ffn_norm", "pre_ff_layernorm")), self._feed_forward(hp, at(hf="feed_forward"))),
        )

    def _mixer(self, hp: JambaParams, at: Name) -> Block:
        if at.layer in hp.attention_layers:
            return SelfAttention(at(hf="self_attn"), hp, rope=None)
        return MambaMixer(at(hf="mamba"), hp, normed=True)

    def _feed_forward(self, hp: JambaParams, at: Name) -> Block:
        if at.layer not in hp.expert_layers:
            return GatedMLP(at, hp.n_embd, hp.n_ff)
        names = ("router.weight", *EXPERT_BY_EXPERT)
        return Experts(at, hp.n_embd, hp.n_ff, hp.n_expert, hp.n_expert_used, hf=names, gating="best of the softmax")

    def implied_keys(self, hp: JambaParams, format: Format) -> Mapping[str, Any]:
        return {"ssm.inner_size": hp.d_inner} if format == "gguf" else {"mamba_expand": 2, "hidden_act": "silu"}
