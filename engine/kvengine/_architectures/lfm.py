"""LFM2 and LFM3: attention in some layers, and in the others a gated convolution, whose window is the only state.

These are the hybrids with sliding-window attention. In LFM3 some attention layers slide and some see everything. In
LFM2, `window` makes all of them slide.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from kvengine.ext import (
    Block,
    CausalConv,
    Chain,
    Codec,
    Decoder,
    Format,
    GatedMLP,
    Graph,
    HParams,
    HybridParams,
    Linear,
    ModelError,
    Name,
    Residual,
    RMSNorm,
    Rope,
    RopeParams,
    SelfAttention,
    Source,
    Tensor,
    TwoRopeParams,
    Window,
    amend,
    hparam,
    null_for_zero,
    register,
)


@dataclass(frozen=True)
class _LfmParams(HybridParams, RopeParams):
    eps: float = amend(HParams, "eps", hf="norm_eps")
    tied: bool = amend(HParams, "tied", True)
    d_conv: int = hparam(3, gguf="shortconv.l_cache", hf="conv_L_cache", low=2, draws=(2, 4))
    # Published configs give a number from which the width is worked out in several steps.
    n_ff: int = hparam(
        96,
        gguf="feed_forward_length",
        hf=Codec(
            lambda file: file.tensors["layers.0.feed_forward.w1.weight"][0], lambda hp: {"intermediate_size": hp.n_ff}
        ),
    )
    window: int = hparam(
        0, gguf="attention.sliding_window", hf=null_for_zero("sliding_window", "window"), absent=0, low=0
    )

    def slides(self, layer: int) -> bool:
        return self.window > 0

    def kind(self, layer: int) -> str:
        if layer not in self.attention_layers:
            return "conv"
        return "sliding_attention" if self.slides(layer) else "full_attention"


def _layers_of(*kinds: str) -> Codec:
    def read(file: Source) -> Any:
        if not file.values.get("layer_types"):
            return file.values["full_attn_idxs"]
        return [i for i, kind in enumerate(file.values["layer_types"]) if kind in kinds]

    return Codec(read)


@dataclass(frozen=True)
class Lfm2Params(_LfmParams):
    heads_fill_width = True

    attention_layers: tuple[int, ...] = amend(HybridParams, "attention_layers", hf=_layers_of("full_attention"))
    window: int = amend(_LfmParams, "window", hf=Codec(lambda file: 0), draws=(2, 4, 8))
    rope_scaling: str = amend(RopeParams, "rope_scaling", draws=())  # a folder cannot hold it together with a window


@dataclass(frozen=True)
class Lfm3Params(_LfmParams, TwoRopeParams):
    n_layer: int = amend(HParams, "n_layer", 4)
    attention_layers: tuple[int, ...] = amend(
        HybridParams, "attention_layers", (1, 3), hf=_layers_of("full_attention", "sliding_attention"), draws=()
    )
    window_layers: tuple[int, ...] = hparam(
        (1,),
        gguf=Codec(
            lambda file: [i for i, on in enumerate(file.values["attention.sliding_window_pattern"]) if on],
            lambda hp: {"attention.sliding_window_pattern": [i in hp.window_layers for i in range(hp.n_layer)]},
        ),
        hf=_layers_of("sliding_attention"),
        low=0,
        draws=((3,),),
    )
    window: int = amend(_LfmParams, "window", 8, low=1, draws=(2, 3, 4, 16))
    rope_scaling: str = amend(RopeParams, "rope_scaling", choices=("none",), hf=Codec(lambda file: "none"), draws=())
    # The fastest pairs of a full layer's heads turn, at the rates they would have if all did.
    rope_fraction: float = hparam(
        0.5, gguf="rope.fraction", hf="rope_parameters.full_attention.partial_rotary_factor", absent=1.0, high=1
    )
    sandwich: bool = hparam(True, gguf="use_sandwich_norm", hf="use_sandwich_norm", absent=True)
    gated: bool = hparam(True, gguf="use_attention_gate", hf="use_attention_gate", absent=True)

    def check(self) -> None:
        super().check()
        if not set(self.window_layers) <= set(self.attention_layers):
            raise ModelError(f"window_layers must be among attention_layers {list(self.attention_layers)}")

    def slides(self, layer: int) -> bool:
        return layer in self.window_layers


class _ShortConv(Block):
    def __init__(self, at: Name, hp: _LfmParams) -> None:
        self.project = Linear(at("in_proj", "in_proj"), hp.n_embd, 3 * hp.n_embd)
        self.conv = CausalConv(at("conv", "conv"), hp.n_embd, hp.d_conv, bias=False)
        self.out = Linear(at("out_proj", "out_proj"), hp.n_embd, hp.n_embd)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        before, after, x = g.split(self.project(g, x), *[x.shape[-1]] * 3)
        return self.out(g, after * self.conv(g, before * x))


class _Attention(SelfAttention):
    def __init__(self, at: Name, hp: _LfmParams, rope: Rope, window: int, *, gated: bool = False, **hf: Any) -> None:
        def norm(at: Name) -> Block:
            return RMSNorm(at, hp.head_dim, hp.eps)

        super().__init__(at, hp, rope=rope, window=Window(window) if window else None, head_norm=norm, **hf)
        self.gate = Linear(at("attn_gate", "g_proj"), hp.n_embd, hp.n_head) if gated else None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads = self.attended(g, *self.heads(g, x))
        if self.gate:
            heads = heads * g.sigmoid(self.gate(g, x)).reshape(-1, self.counts[0], 1)
        return self.output(g, heads)


P = TypeVar("P", bound=_LfmParams)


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
                self.attention(hp, at(hf="self_attn")) if attends else _ShortConv(at("shortconv", "conv"), hp),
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
        return _Attention(at, hp, hp.rope(), hp.window, **names)

    def courtesy_keys(self, hp: Lfm2Params, format: Format) -> Mapping[str, Any]:
        unadjusted = {"block_auto_adjust_ff_dim": False, "block_multiple_of": 1, "block_ffn_dim_multiplier": 1.0}
        return {} if format == "gguf" else {"block_dim": hp.n_embd, "block_ff_dim": hp.n_ff, **unadjusted}

    def file_keys(self, hp: Lfm2Params, format: Format) -> dict[str, Any]:
        if format == "gguf" or not hp.window:
            return super().file_keys(hp, format)
        # transformers' LFM2 has no window, but its LFM3 without gates and extra norms is the same model.
        sliding: dict[str, Any] = {"window_layers": hp.attention_layers, "window_rope_base": hp.rope_base}
        same = Lfm3Params(**vars(hp) | sliding, sandwich=False, gated=False)
        return {"model_type": Lfm3.hf_type, "architectures": [Lfm3.hf_class], **Lfm3().file_keys(same, format)}


@register
class Lfm3(_Lfm[Lfm3Params]):
    name = "lfm3"
    hf_type = "lfm3"
    hf_class = "Lfm3ForCausalLM"
    hparams = Lfm3Params

    def attention(self, hp: Lfm3Params, at: Name) -> Block:
        if hp.slides(at.layer):
            return _Attention(at, hp, hp.window_rope(), hp.window, gated=hp.gated)
        n_turning = int(hp.rope_fraction * hp.head_dim // 2)
        rope = Rope(tuple(rate * (i < n_turning) for i, rate in enumerate(hp.rope().frequencies)))
        return _Attention(at, hp, rope, 0, gated=hp.gated)

    def after(self, hp: Lfm3Params, at: Name) -> Block:
        return self.norm(hp, at) if hp.sandwich else Chain()

    def implied_keys(self, hp: Lfm3Params, format: Format) -> Mapping[str, Any]:
        rope = {hp.hf_rope_group + "rope_type": "proportional"}
        return {} if format == "gguf" else {**super().implied_keys(hp, format), **rope}
