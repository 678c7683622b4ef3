"""The hyperparameters of Gemma 2 and 3."""

from dataclasses import dataclass
from typing import ClassVar

from kvengine.ext import RopeParams, TwoRopeParams, WindowParams, amend, hparam, null_for_zero


@dataclass(frozen=True)
class GemmaParams(WindowParams, RopeParams):
    n_layer_27b: ClassVar[int]

    n_ff: int = hparam(96, gguf="feed_forward_length", hf="intermediate_size")
    logit_cap: float = hparam(
        0.0, gguf="final_logit_softcapping", hf=null_for_zero("final_logit_softcapping", "logit_cap"), absent=0.0, low=0
    )

    @property
    def query_scalar(self) -> int:
        """GGUF does not store this. The 27B model, known by its number of layers, differs from the rest."""
        return self.n_embd // self.n_head if self.n_layer == self.n_layer_27b else self.head_dim


@dataclass(frozen=True)
class Gemma2Params(GemmaParams):
    n_layer_27b = 46

    tied: bool = amend(GemmaParams, "tied", True)
    logit_cap: float = amend(GemmaParams, "logit_cap", 8.0, absent=30.0, low=1)
    score_cap: float = hparam(4.0, gguf="attn_logit_softcapping", hf="attn_logit_softcapping", absent=50.0, low=1)

    def check(self) -> None:
        super().check()
        self.require("tied", True, "llama.cpp has no output weights for this architecture")


@dataclass(frozen=True)
class Gemma3Params(GemmaParams, TwoRopeParams):
    n_layer_27b = 62

    # Six, because llama.cpp aborts without a full layer, and its older builds fix the period at six.
    n_layer: int = amend(GemmaParams, "n_layer", 6)
    window_period: int = amend(GemmaParams, "window_period", 6, absent=6, draws=(2,))
    # Those builds also fix the windowed layers' base at 10000, so it is the other one that differs.
    rope_base: float = amend(TwoRopeParams, "rope_base", 1000.0)
    window_rope_base: float = amend(TwoRopeParams, "window_rope_base", 10000.0)
