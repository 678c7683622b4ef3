"""The hyperparameters of rotary positions."""

from dataclasses import dataclass
from typing import Any

from kvengine._blocks.attention import AttentionParams
from kvengine._spec.hparams import Codec, Source, hparam
from kvengine._spec.memory import Rope


def _hf_rope(file: Source, *keys: str) -> Any:
    """Configs have kept these in several places."""
    groups = ("rope_parameters.full_attention.", "rope_parameters.", "rope_scaling.")
    return next((file.values[group + key] for group in groups for key in keys if group + key in file.values), None)


def _hf_scaling(file: Source) -> Any:
    kind = _hf_rope(file, "rope_type", "type")
    return "none" if kind == "default" else kind


@dataclass(frozen=True)
class RopeParams(AttentionParams):
    hf_rope_group = "rope_parameters."

    rope_base: float = hparam(
        10000.0,
        gguf="rope.freq_base",
        hf=Codec(
            lambda file: _hf_rope(file, "rope_theta") or file.values["rope_theta"],
            lambda hp: {hp.hf_rope_group + "rope_theta": hp.rope_base},
        ),
        absent=10000.0,
        draws=(100.0,),
    )
    rope_scaling: str = hparam(
        "none",
        gguf="rope.scaling.type",
        hf=Codec(_hf_scaling, lambda hp: {hp.hf_rope_group + "rope_type": hp.rope_scaling.replace("none", "default")}),
        absent="none",
        choices=("none", "linear"),
        draws=("linear",),
    )
    rope_factor: float = hparam(
        2.0,
        gguf=Codec(
            lambda file: file.values["rope.scaling.factor"] or None,
            lambda hp: {"rope.scaling.factor": hp.rope_factor} if hp.rope_scaling != "none" else {},
        ),
        hf=Codec(
            lambda file: _hf_rope(file, "factor"),
            lambda hp: {hp.hf_rope_group + "factor": hp.rope_factor} if hp.rope_scaling != "none" else {},
        ),
        absent=lambda hp: 2.0 if hp["rope_scaling"] == "none" else 1.0,
    )

    def rope(self, *, interleaved: bool = False) -> Rope:
        stretch = self.rope_factor if self.rope_scaling == "linear" else 1.0
        return Rope.of(self.head_dim, self.rope_base, stretch=stretch, interleaved=interleaved)
