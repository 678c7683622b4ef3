"""Gemma 2 and 3: sliding-window layers with a full one after every few. Gemma 3 has a rotation base for each kind."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from kvengine.ext import (
    Block,
    Chain,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    Name,
    Residual,
    RMSNorm,
    SelfAttention,
    Softcap,
    register,
)

from .params import Gemma2Params, Gemma3Params, GemmaParams

P = TypeVar("P", bound=GemmaParams)


class _Gemma(Decoder[P]):
    @abstractmethod
    def attention(self, hp: P, at: Name) -> Block: ...

    def layer(self, hp: P, at: Name) -> Block:
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "input_layernorm")),
                self.attention(hp, at(hf="self_attn")),
                self.norm(hp, at("post_attention_norm", "post_attention_layernorm")),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "pre_feedforward_layernorm")),
                GatedMLP(at(hf="mlp"), hp.n_embd, hp.n_ff, Graph.gelu),
                self.norm(hp, at("post_ffw_norm", "post_feedforward_layernorm")),
            ),
        )

    def norm(self, hp: P, at: Name) -> Block:
        return RMSNorm(at, hp.n_embd, hp.eps, centred=True)

    def embedding_scale(self, hp: P) -> float:
        return math.sqrt(hp.n_embd)

    def after_logits(self, hp: P) -> Block:
        return Softcap(hp.logit_cap)

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        if format == "gguf":
            return {}
        return {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": hp.query_scalar,
            "layer_types": hp.layer_types(),
            "use_bidirectional_attention": False,
        }

    def courtesy_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"attention_bias": False}


@register
class Gemma2(_Gemma[Gemma2Params]):
    name = "gemma2"
    hf_type = "gemma2"
    hf_class = "Gemma2ForCausalLM"
    hparams = Gemma2Params

    def attention(self, hp: Gemma2Params, at: Name) -> Block:
        return SelfAttention(
            at, hp, rope=hp.rope(), window=hp.window_of(at.layer), scale=hp.query_scalar**-0.5, softcap=hp.score_cap
        )

    def courtesy_keys(self, hp: Gemma2Params, format: Format) -> Mapping[str, Any]:
        """Google's own configs name the activation twice, and SGLang reads both."""
        again = {} if format == "gguf" else {"hidden_act": "gelu_pytorch_tanh"}
        return {**super().courtesy_keys(hp, format), **again}


@register
class Gemma3(_Gemma[Gemma3Params]):
    name = "gemma3"
    hf_type = "gemma3_text"
    hf_class = "Gemma3ForCausalLM"
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    hparams = Gemma3Params

    def attention(self, hp: Gemma3Params, at: Name) -> Block:
        window = hp.window_of(at.layer)
        return SelfAttention(
            at,
            hp,
            rope=hp.window_rope() if window else hp.rope(),
            window=window,
            scale=hp.query_scalar**-0.5,
            head_norm=lambda at: RMSNorm(at, hp.head_dim, hp.eps, centred=True),
        )
