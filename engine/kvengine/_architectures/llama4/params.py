"""Llama 4's hyperparameters."""

from dataclasses import dataclass
from typing import Any

from kvengine.ext import Codec, ExpertParams, HParams, LlamaRopeParams, ModelError, Source, amend, hparam

_PERIOD = 4
_N_EXPERT_UNNORMED = 128  # GGUF has no key for qk_norm; Maverick, which lacks the norm, is known by this


def _gguf_qk_norm(hp: "Llama4Params") -> dict[str, Any]:
    hp.require("qk_norm", hp.n_expert != _N_EXPERT_UNNORMED, "in a GGUF file it follows from n_expert")
    return {}


def _hf_temperature_period(file: Source) -> Any:
    if not file.values.get("attn_temperature_tuning", True):
        raise ModelError("Llama 4 without attn_temperature_tuning is not implemented")
    return file.values["floor_scale"]


@dataclass(frozen=True)
class Llama4Params(LlamaRopeParams, ExpertParams):
    n_layer: int = amend(HParams, "n_layer", _PERIOD)
    rope_scaling: str = amend(LlamaRopeParams, "rope_scaling", choices=("none", "linear", "llama3"), draws=("llama3",))
    chunk: int = hparam(8, gguf="attention.chunk_size", hf="attention_chunk_size", absent=8192, draws=(2, 3, 4, 16))
    temperature_period: int = hparam(
        8,
        gguf="attention.temperature_length",
        hf=Codec(_hf_temperature_period, lambda hp: {"floor_scale": hp.temperature_period}),
        absent=8192,
    )
    n_expert: int = amend(ExpertParams, "n_expert", hf="num_local_experts")
    qk_norm: bool = hparam(
        True,
        gguf=Codec(lambda file: file.values["expert_count"] != _N_EXPERT_UNNORMED, _gguf_qk_norm),
        hf="use_qk_norm",
        absent=True,
    )
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size_mlp")
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="intermediate_size")
    expert_period: int = hparam(2, gguf="interleave_moe_layer_step", hf="interleave_moe_layer_step", absent=1)

    def is_chunked(self, layer: int) -> bool:
        return (layer + 1) % _PERIOD != 0
