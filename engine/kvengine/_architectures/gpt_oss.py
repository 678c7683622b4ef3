"""gpt-oss: every head has a sink, a learned score that takes attention but has no value. Windows alternate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvengine.ext import (
    TRANSPOSED,
    Block,
    Chain,
    Decoder,
    ExpertParams,
    Experts,
    Format,
    Graph,
    Name,
    Residual,
    Role,
    RopeParams,
    SelfAttention,
    Tensor,
    Transform,
    WindowParams,
    amend,
    hparam,
    register,
)

_LIMIT = 7.0
_SHARPNESS = 1.702


@dataclass(frozen=True)
class GptOssParams(WindowParams, RopeParams, ExpertParams):
    rope_scaling: str = amend(RopeParams, "rope_scaling", "yarn", draws=("none",))
    n_expert: int = amend(ExpertParams, "n_expert", hf="num_local_experts")
    n_ff: int = hparam(32, gguf="expert_feed_forward_length", hf="intermediate_size")

    def check(self) -> None:
        super().check()
        self.require("tied", False, "llama.cpp needs this architecture's output weights")


class _Experts(Experts):
    """With biases and a clamped gate. Hugging Face stores gate and up in alternating columns."""

    def __init__(self, at: Name, hp: GptOssParams) -> None:
        n, n_embd, n_ff = hp.n_expert, hp.n_embd, hp.n_ff
        names = ("router.weight", "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
        super().__init__(at, n_embd, n_ff, n, hp.n_expert_used, hf=names)
        self.store(transform=TRANSPOSED)
        columns = Transform(lambda w: w.swapaxes(1, 2)[..., None], lambda w: w[..., 0].swapaxes(1, 2))
        self.gate, self.up = (
            replace(w, transform=columns, hf_axis=3, hf_shape=(n, n_embd, 2 * n_ff)) for w in (self.gate, self.up)
        )
        self.biases = [
            at(f"ffn_{name}_exps.bias", "experts.gate_up_proj_bias").declare(
                (n, n_ff), Role.BIAS, transform=Transform(lambda b: b[..., None]), hf_axis=2, hf_shape=(n, 2 * n_ff)
            )
            for name in ("gate", "up")
        ]
        self.down_bias = at("ffn_down_exps.bias", "experts.down_proj_bias").declare((n, n_embd), Role.BIAS)
        self.router_bias = at("ffn_gate_inp.bias", "router.bias").declare((n,), Role.BIAS)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        shares = self.shares(g, g.linear(x, g.weight(self.router.name)) + g.weight(self.router_bias.name))
        gate, up = (wide + g.weight(bias.name) for wide, bias in zip(self.widened(g, x), self.biases, strict=True))
        gate = g.clamp(gate, high=_LIMIT)
        hidden = gate * g.sigmoid(gate * _SHARPNESS) * (g.clamp(up, -_LIMIT, _LIMIT) + 1)
        down_bias = g.weight(self.down_bias.name).reshape(*self.down_bias.shape, 1)
        return self.mixed(g, hidden * shares) + self.mixed(g, shares, down_bias)


@register
class GptOss(Decoder[GptOssParams]):
    name = "gpt-oss"
    hf_type = "gpt_oss"
    hf_class = "GptOssForCausalLM"
    hparams = GptOssParams

    def layer(self, hp: GptOssParams, at: Name) -> Block:
        window = hp.window_of(at.layer)
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                SelfAttention(
                    at(hf="self_attn"), hp, rope=hp.rope(), window=window, sinks=True, bias=True, output_bias=True
                ),
            ),
            Residual(self.norm(hp, at("post_attention_norm", "post_attention_layernorm")), _Experts(at(hf="mlp"), hp)),
        )

    def implied_keys(self, hp: GptOssParams, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {"feed_forward_length": hp.n_ff}
        return {"layer_types": hp.layer_types(), "swiglu_limit": _LIMIT, "swiglu_alpha": _SHARPNESS}
