"""The hyperparameters of LFM2 and LFM3."""

from dataclasses import dataclass
from typing import Any

from kvengine.ext import (
    Codec,
    HParams,
    HybridParams,
    ModelError,
    RopeParams,
    Source,
    TwoRopeParams,
    amend,
    hparam,
    null_for_zero,
)


@dataclass(frozen=True)
class LfmParams(HybridParams, RopeParams):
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
class Lfm2Params(LfmParams):
    heads_fill_width = True

    attention_layers: tuple[int, ...] = amend(HybridParams, "attention_layers", hf=_layers_of("full_attention"))
    window: int = amend(LfmParams, "window", hf=Codec(lambda file: 0), draws=(2, 4, 8))
    rope_scaling: str = amend(RopeParams, "rope_scaling", draws=())  # a folder cannot hold it together with a window


_DIVISORS = "rope_freqs.weight"
_STILL = 1e30
"""llama.cpp turns every pair, and divides each one's rate by a number from the file."""


def _gguf_fraction(file: Source) -> Any:
    divisors = file.values.get(_DIVISORS, [1])
    if divisors != sorted(divisors) or any(1 != divisor < _STILL / 2 for divisor in divisors):
        raise ModelError(f"{_DIVISORS} may only stop the slowest pairs from turning")
    return file.values.get("rope.fraction", divisors.count(1) / len(divisors))


def _fraction_keys(hp: "Lfm3Params") -> dict[str, Any]:
    divisors = [1.0 if i < hp.n_turning else _STILL for i in range(hp.head_dim // 2)]
    return {"rope.fraction": hp.rope_fraction} | (
        {_DIVISORS: divisors} if hp.window_layers != hp.attention_layers else {}
    )


@dataclass(frozen=True)
class Lfm3Params(LfmParams, TwoRopeParams):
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
    window: int = amend(LfmParams, "window", 8, low=1, draws=(2, 3, 4, 16))
    rope_scaling: str = amend(
        RopeParams,
        "rope_scaling",
        choices=("none",),
        gguf=Codec(lambda file: file.values.get("rope.scaling.type", "none")),
        hf=Codec(lambda file: "none"),
        draws=(),
    )
    # The fastest pairs of a full layer's heads turn, at the rates they would have if all did.
    rope_fraction: float = hparam(
        0.5,
        gguf=Codec(_gguf_fraction, _fraction_keys),
        hf="rope_parameters.full_attention.partial_rotary_factor",
        absent=1.0,
        high=1,
    )
    sandwich: bool = hparam(True, gguf="use_sandwich_norm", hf="use_sandwich_norm", absent=True)
    gated: bool = hparam(True, gguf="use_attention_gate", hf="use_attention_gate", absent=True)

    def check(self) -> None:
        super().check()
        if not set(self.window_layers) <= set(self.attention_layers):
            raise ModelError(f"window_layers must be among attention_layers {list(self.attention_layers)}")

    @property
    def n_turning(self) -> int:
        return int(self.rope_fraction * self.head_dim // 2)

    def slides(self, layer: int) -> bool:
        return layer in self.window_layers
