"""Kimi Linear's hyperparameters."""

from dataclasses import dataclass
from typing import Any

from kvengine.ext import Codec, ExpertParams, HParams, HybridParams, LatentParams, amend, hparam


def _hf_layers(hp: "KimiLinearParams") -> dict[str, Any]:
    """They are counted from one."""
    return {
        "linear_attn_config.full_attn_layers": [i + 1 for i in hp.attention_layers],
        "linear_attn_config.kda_layers": [i + 1 for i in range(hp.n_layer) if i not in hp.attention_layers],
    }


@dataclass(frozen=True)
class KimiLinearParams(LatentParams, HybridParams, ExpertParams):
    n_layer: int = amend(HParams, "n_layer", 3)
    n_ctx_train: int = amend(HParams, "n_ctx_train", hf="model_max_length")
    n_head_kv: int = amend(LatentParams, "n_head_kv", gguf=Codec(lambda file: 1))
    q_rank: int = amend(LatentParams, "q_rank", 0, high=0)  # llama.cpp computes no other
    attention_layers: tuple[int, ...] = amend(
        HybridParams,
        "attention_layers",
        hf=Codec(lambda file: [i - 1 for i in file.values["linear_attn_config.full_attn_layers"]], _hf_layers),
    )
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="linear_attn_config.short_conv_kernel_size", low=2, draws=(2, 3))
    d_state: int = hparam(32, gguf="kda.head_dim", hf="linear_attn_config.head_dim")
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    n_layer_dense: int = hparam(1, gguf="leading_dense_block_count", hf="first_k_dense_replace", absent=0, low=0)
    n_expert_used: int = amend(ExpertParams, "n_expert_used", hf=("num_experts_per_token", "num_experts_per_tok"))
    n_expert_shared: int = hparam(1, gguf="expert_shared_count", hf=("num_shared_experts", "n_shared_experts"))
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="moe_intermediate_size")
    expert_scale: float = hparam(1.5, gguf="expert_weights_scale", hf="routed_scaling_factor", absent=1.0)

    def check(self) -> None:
        super().check()
        self.require("tied", False, "llama.cpp needs output weights in this architecture")
