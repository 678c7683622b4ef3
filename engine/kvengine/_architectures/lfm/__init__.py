"""LFM2 and LFM3: attention in some layers, and in the others a gated convolution, whose window is the only state.

These are the hybrids with sliding-window attention. In LFM3 some attention layers slide and some see everything. In
LFM2, `window` makes all of them slide.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from kvengine.ext import Architecture, Block, Chain, Decoder, Format, GatedMLP, HParams, Name, Residual, Rope, register

from .mixers import LfmAttention, ShortConv
from .params import Lfm2Params, Lfm3Params, LfmParams

P = TypeVar("P", bound=LfmParams)


class _Lfm(Decoder[P]):
    hf_norm = "model.embedding_norm"
    gguf_norm = "token_embd_norm"

    @abstractmethod
    def attention(self, hp: P, at: Name) -> Block: ...

    def after(self, hp: P, at: Name) -> Block:
        return Chain()

    def layer(self, hp: P, at: Name) -> Block:
        attends = at.layer in hp.attention_layers
        return Chain(
            Residual(
                self.norm(hp, at("attn_norm", "operator_norm")),
                self.attention(hp, at(hf="self_attn")) if attends else ShortConv(at("shortconv", "conv"), hp),
                self.after(hp, at("post_attention_norm", "post_operator_norm")),
            ),
            Residual(
                self.norm(hp, at("ffn_norm", "ffn_norm")),
                GatedMLP(at(hf="feed_forward"), hp.n_embd, hp.n_ff, hf=("w1", "w3", "w2")),
                self.after(hp, at("post_ffw_norm", "post_ffn_norm")),
            ),
        )

    def implied_keys(self, hp: P, format: Format) -> Mapping[str, Any]:
        return {} if format == "gguf" else {"layer_types": list(map(hp.kind, range(hp.n_layer))), "conv_bias": False}


@register
class Lfm2(_Lfm[Lfm2Params]):
    name = "lfm2"
    hf_type = "lfm2"
    hf_class = "Lfm2ForCausalLM"
    hparams = Lfm2Params

    def attention(self, hp: Lfm2Params, at: Name) -> Block:
        names: dict[str, Any] = {} if hp.window else {"hf_norm": "layernorm", "hf_output": "out_proj"}
        return LfmAttention(at, hp, hp.rope(), hp.window, **names)

    def courtesy_keys(self, hp: Lfm2Params, format: Format) -> Mapping[str, Any]:
        unadjusted = {"block_auto_adjust_ff_dim": False, "block_multiple_of": 1, "block_ffn_dim_multiplier": 1.0}
        sizes = {"block_dim": hp.n_embd, "conv_dim": hp.n_embd, "block_ff_dim": hp.n_ff}
        return {} if format == "gguf" else sizes | unadjusted

    def file_keys(self, hp: Lfm2Params, format: Format) -> dict[str, Any]:
        if format == "gguf" or not hp.window:
            return super().file_keys(hp, format)
        return {"model_type": Lfm3.hf_type, "architectures": [Lfm3.hf_class], **Lfm3().file_keys(_as_lfm3(hp), format)}

    def canonical(self, hp: Lfm2Params) -> tuple[Architecture[Any], HParams]:
        return (Lfm3(), _as_lfm3(hp)) if hp.window and hp.rope_scaling == "none" else (self, hp)


def _as_lfm3(hp: Lfm2Params) -> Lfm3Params:
    """transformers' LFM2 has no window, but its LFM3 without gates and extra norms is the same model."""
    sliding: dict[str, Any] = {"window_layers": hp.attention_layers, "window_rope_base": hp.rope_base}
    return Lfm3Params(**vars(hp) | sliding, sandwich=False, gated=False)


@register
class Lfm3(_Lfm[Lfm3Params]):
    name = "lfm3"
    hf_type = "lfm3"
    hf_class = "Lfm3ForCausalLM"
    gguf_names: ClassVar[Mapping[str, str]] = {"token_embd_norm.weight": "output_norm.weight"}
    hparams = Lfm3Params

    def attention(self, hp: Lfm3Params, at: Name) -> Block:
        if hp.slides(at.layer):
            return LfmAttention(at, hp, hp.window_rope(), hp.window, gated=hp.gated)
        rope = Rope(tuple(rate * (i < hp.n_turning) for i, rate in enumerate(hp.rope().frequencies)))
        return LfmAttention(at, hp, rope, 0, gated=hp.gated)

    def after(self, hp: Lfm3Params, at: Name) -> Block:
        return self.norm(hp, at) if hp.sandwich else Chain()

    def implied_keys(self, hp: Lfm3Params, format: Format) -> Mapping[str, Any]:
        rope = {hp.hf_rope_group + "rope_type": "proportional"}
        return {} if format == "gguf" else {**super().implied_keys(hp, format), **rope}
