"""The hyperparameters of DeepSeek-V2, DeepSeek-V3.2 and GLM-5."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from kvengine.ext import Codec, ExpertParams, LatentParams, ModelError, RopeParams, amend, hf_scaling_key, hparam

_YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"


@dataclass(frozen=True)
class DeepSeek2Params(LatentParams, RopeParams, ExpertParams):
    rope_scaling: str = amend(RopeParams, "rope_scaling", "yarn", draws=("none",))
    yarn_weight: float = hparam(
        0.707,
        gguf=Codec(
            lambda file: round(file.values[_YARN_WEIGHT] * 10, 6),
            lambda hp: {_YARN_WEIGHT: hp.yarn_weight / 10} if hp.rope_scaling == "yarn" else {},
        ),
        hf=hf_scaling_key("mscale_all_dim", "yarn_weight", "yarn"),
        absent=lambda hp: 0.0 if hp["rope_scaling"] == "yarn" else 0.707,  # the engines disagree over YaRN without it
    )
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    n_layer_dense: int = hparam(1, gguf="leading_dense_block_count", hf="first_k_dense_replace", absent=0, low=0)
    n_expert: int = amend(ExpertParams, "n_expert", hf="n_routed_experts")
    n_expert_shared: int = hparam(1, gguf="expert_shared_count", hf="n_shared_experts")
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="moe_intermediate_size")
    expert_scale: float = hparam(1.5, gguf="expert_weights_scale", hf="routed_scaling_factor", absent=1.0)

    @property
    def sharpening(self) -> float:
        """Here YaRN sharpens the whole score, and not only its rotated part."""
        return (1 + 0.1 * self.yarn_weight * math.log(self.rope_factor)) ** 2 if self.rope_scaling == "yarn" else 1.0


@dataclass(frozen=True)
class DeepSeek32Params(DeepSeek2Params):
    index_interleaved: ClassVar[bool] = False

    # As published. After V2, llama.cpp computes what transformers does only with this value.
    yarn_weight: float = amend(
        DeepSeek2Params, "yarn_weight", 1.0, absent=lambda hp: float(hp["rope_scaling"] != "yarn")
    )
    q_rank: int = amend(LatentParams, "q_rank", low=1)
    top_k: int = hparam(4, gguf="attention.indexer.top_k", hf="index_topk", draws=(2, 8))
    # A key that no head matches scores exactly zero. With fewer heads, many keys would tie there.
    n_index_head: int = hparam(8, gguf="attention.indexer.head_count", hf="index_n_heads", high=4096)
    # The narrowest that llama.cpp's Hadamard transform takes.
    index_dim: int = hparam(64, gguf="attention.indexer.key_length", hf="index_head_dim", high=2048)

    def check(self) -> None:
        super().check()
        if self.index_dim < self.head_dim:
            raise ModelError(f"index_dim ({self.index_dim}) must hold the rotated head_dim ({self.head_dim})")

    def indexer_of(self, layer: int) -> int:
        return layer


def _every_layer(hp: Mapping[str, Any]) -> Any:
    return tuple(range(hp["n_layer"]))


def _marked(key: str, own: Any, shared: Any) -> Codec:
    """A list with a mark for each layer."""
    return Codec(
        lambda file: [i for i, mark in enumerate(file.values[key]) if mark == own],
        lambda hp: {key: [own if i in hp.index_layers else shared for i in range(hp.n_layer)]},
    )


@dataclass(frozen=True)
class GlmDsaParams(DeepSeek32Params):
    index_interleaved = True

    n_layer: int = amend(LatentParams, "n_layer", 3)
    rope_scaling: str = amend(RopeParams, "rope_scaling", choices=("none",), draws=())
    index_layers: tuple[int, ...] = hparam(
        (0, 1),
        gguf=_marked("attention.indexer.types", True, False),
        hf=_marked("indexer_types", "full", "shared"),
        absent=_every_layer,
        low=0,
        draws=((0, 2),),
    )

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        return super().following(values, given) | ({"index_layers": (0,)} if values["n_layer"] == 1 else {})

    def check(self) -> None:
        super().check()
        self.require_layers("index_layers")
        if 0 not in self.index_layers:
            raise ModelError("index_layers must name layer 0, which has no earlier indexer to follow")

    def indexer_of(self, layer: int) -> int:
        return max(i for i in self.index_layers if i <= layer)
