"""Mamba-2: no attention. Each layer remembers a short convolution window and a decaying state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvengine.ext import Block, Codec, Decoder, Format, HParams, Mamba2Mixer, Name, Residual, hparam, register


@dataclass(frozen=True)
class Mamba2Params(HParams):
    eps: float = hparam(1e-5, gguf="attention.layer_norm_rms_epsilon", hf="layer_norm_epsilon")
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="conv_kernel", low=2, draws=(2, 3))
    d_state: int = hparam(16, gguf="ssm.state_size", hf="state_size")
    n_group: int = hparam(1, gguf="ssm.group_count", hf="n_groups", draws=(2,))
    n_ssm_head: int = hparam(
        8,
        gguf=Codec(
            lambda file: file.values["ssm.time_step_rank"],
            # Some llama.cpp builds read the first key and some the second.
            lambda hp: {"ssm.time_step_rank": hp.n_ssm_head, "attention.head_count": hp.n_ssm_head},
        ),
        hf="num_heads",
    )

    @property
    def d_inner(self) -> int:
        return 2 * self.n_embd  # llama.cpp supports no other expansion

    def check(self) -> None:
        super().check()
        self.require_multiple("d_inner", "n_ssm_head")
        self.require_multiple("n_ssm_head", "n_group")


@register
class Mamba2(Decoder[Mamba2Params]):
    name = "mamba2"
    hf_type = "mamba2"
    hf_class = "Mamba2ForCausalLM"
    hf_embedding = "backbone.embeddings"
    hf_layers = "backbone.layers"
    hf_norm = "backbone.norm_f"
    hparams = Mamba2Params

    def layer(self, hp: Mamba2Params, at: Name) -> Block:
        return Residual(
            self.norm(hp, at("attn_norm", "norm")),
            Mamba2Mixer(
                at(hf="mixer"),
                hp.n_embd,
                d_inner=hp.d_inner,
                d_state=hp.d_state,
                d_conv=hp.d_conv,
                n_head=hp.n_ssm_head,
                n_group=hp.n_group,
                eps=hp.eps,
            ),
        )

    def implied_keys(self, hp: Mamba2Params, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"ssm.inner_size": hp.d_inner, "feed_forward_length": 0}
        return {"expand": 2, "head_dim": hp.d_inner // hp.n_ssm_head, "hidden_act": "silu"}
