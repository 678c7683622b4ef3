"""RWKV-7's hyperparameters."""

from dataclasses import dataclass

from kvengine.ext import HParams, amend, hparam


@dataclass(frozen=True)
class Rwkv7Params(HParams):
    n_embd: int = amend(HParams, "n_embd", 128, draws=(64,))
    eps: float = amend(HParams, "eps", gguf="attention.layer_norm_epsilon", hf="norm_eps")
    # llama.cpp's kernels take a head in whole vectors, of up to 64 numbers.
    head_dim: int = hparam(64, gguf="wkv.head_size", hf="head_dim")
    n_ff: int = hparam(128, gguf="feed_forward_length", hf="intermediate_size", absent=lambda hp: 4 * hp["n_embd"])
    decay_rank: int = hparam(16, gguf="attention.decay_lora_rank", hf="decay_low_rank_dim")
    rate_rank: int = hparam(16, gguf="attention.iclr_lora_rank", hf="a_low_rank_dim")
    value_rank: int = hparam(16, gguf="attention.value_residual_mix_lora_rank", hf="v_low_rank_dim")
    gate_rank: int = hparam(16, gguf="attention.gate_lora_rank", hf="gate_low_rank_dim")

    def check(self) -> None:
        super().check()
        self.require_multiple("n_embd", "head_dim")
        self.require("tied", False, "llama.cpp needs this architecture's output weights")
