"""Gemma 2 and 3: sliding-window layers with a full one after every few. Gemma 3 has a rotation base for each kind."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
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
    RopeParams,
    SelfAttention,
    Softcap,
    TwoRopeParams,
    WindowParams,
    amend,
    hparam,
    null_for_zero,
    register,
)


@dataclass(frozen=True)
class _GemmaParams(WindowParams, RopeParams):
    n_layer_27b: ClassVar[int]

    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    logit_cap: float = hparam(
        0.0, gguf="final_logit_softcapping", hf=null_for_zero("final_logit_softcapping", "logit_cap"), absent=0.0, low=0
    )

    @property
    def query_scalar(self) -> int:
        """GGUF does not store this. The 27B model, known by its number of layers, differs from the rest."""
        return self.n_embd // self.n_head if self.n_layer == self.n_layer_27b else self.head_dim


@dataclass(frozen=True)
class Gemma2Params(_GemmaParams):
    n_layer_27b = 46

    tied: bool = amend(_GemmaParams, "tied", True)
    logit_cap: float = amend(_GemmaParams, "logit_cap", 8.0, absent=30.0, low=1)
    score_cap: float = hparam(4.0, gguf="attn_logit_softcapping", hf="attn_logit_softcapping", absent=50.0, low=1)

    def check(self) -> None:
        super().check()
        self.require("tied", True, "llama.cpp has no output weights for this architecture")


@dataclass(frozen=True)
class Gemma3Params(_GemmaParams, TwoRopeParams):
    n_layer_27b = 62

    # Six, because llama.cpp aborts without a full layer, and its older builds fix the period at six.
    n_layer: int = amend(_GemmaParams, "n_layer", 6)
    window_period: int = amend(_GemmaParams, "window_period", 6, absent=6, draws=(2,))
    # Those builds also fix the windowed layers' base at 10000, so it is the other one that differs.
    rope_base: float = amend(TwoRopeParams, "rope_base", 1000.0)
    window_rope_base: float = amend(TwoRopeParams, "window_rope_base", 10000.0)


P = TypeVar("P", bound=_GemmaParams)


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
