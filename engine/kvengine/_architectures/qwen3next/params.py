"""The hyperparameters of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

from kvengine.ext import AxesParams, ExpertParams, HParams, PartialRopeParams, amend, hparam, period_under


@dataclass(frozen=True)
class DeltaParams(PartialRopeParams):
    n_layer: int = amend(HParams, "n_layer", 3)
    eps: float = amend(HParams, "eps", 1e-3)  # so that a norm cannot magnify a reading that nearly cancels
    attention_period: int = hparam(
        2,
        gguf="full_attention_interval",
        hf=period_under("full_attention_interval", "attention_period"),
        absent=4,
        draws=(3,),
    )
    d_conv: int = hparam(4, gguf="ssm.conv_kernel", hf="linear_conv_kernel_dim", low=2, draws=(2, 3))
    d_state: int = hparam(32, gguf="ssm.state_size", hf="linear_key_head_dim")
    n_key_head: int = hparam(2, gguf="ssm.group_count", hf="linear_num_key_heads", draws=(1, 4))
    n_value_head: int = hparam(4, gguf="ssm.time_step_rank", hf="linear_num_value_heads")

    def check(self) -> None:
        super().check()
        self.require_multiple("n_value_head", "n_key_head")

    def attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_period == 0


@dataclass(frozen=True)
class Qwen3NextParams(DeltaParams, ExpertParams):
    n_ff_expert: int = hparam(32, gguf="expert_feed_forward_length", hf="moe_intermediate_size")
    n_ff_shared: int = hparam(32, gguf="expert_shared_feed_forward_length", hf="shared_expert_intermediate_size")


@dataclass(frozen=True)
class Qwen35Params(DeltaParams, AxesParams):
    # llama.cpp adds it to the squared lengths of queries and keys too, where transformers always adds this value.
    eps: float = amend(HParams, "eps", 1e-6)
    rope_fraction: float = amend(PartialRopeParams, "rope_fraction", 0.5, draws=(0.25, 1.0))  # a pair for each axis
    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
