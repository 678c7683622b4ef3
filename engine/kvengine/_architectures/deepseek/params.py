"""DeepSeek-V2's hyperparameters."""

from dataclasses import dataclass
from typing import Any

from kvengine.ext import Codec, ExpertParams, RopeParams, Source, amend, hf_scaling_key, hparam, null_for_zero

_YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"


def _gguf_unrotated(file: Source) -> Any:
    return file.values["attention.key_length_mla"] - file.values["rope.dimension_count"]


@dataclass(frozen=True)
class DeepSeek2Params(RopeParams, ExpertParams):
    """`head_dim` is the rotated part of a head."""

    # transformers gives the latent norms this value, whatever the config says.
    eps: float = amend(RopeParams, "eps", 1e-6)
    head_dim: int = amend(RopeParams, "head_dim", 8, gguf="rope.dimension_count", hf="qk_rope_head_dim", draws=(32,))
    n_head_kv: int = amend(
        RopeParams,
        "n_head_kv",
        1,
        hf=Codec(lambda file: 1, lambda hp: {"num_key_value_heads": hp.n_head}),
        high=1,
        draws=(),
    )
    unrotated_dim: int = hparam(
        16,
        gguf=Codec(_gguf_unrotated, lambda hp: {"attention.key_length_mla": hp.unrotated_dim + hp.head_dim}),
        hf="qk_nope_head_dim",
    )
    value_dim: int = hparam(16, gguf="attention.value_length_mla", hf="v_head_dim")
    kv_rank: int = hparam(32, gguf="attention.kv_lora_rank", hf="kv_lora_rank", draws=(64,))
    q_rank: int = hparam(32, gguf="attention.q_lora_rank", hf=null_for_zero("q_lora_rank", "q_rank"), absent=0, low=0)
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
