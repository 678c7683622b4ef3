"""Gemma 3n's hyperparameters."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from kvengine.ext import Codec, HParams, ModelError, Source, TwoRopeParams, WindowParams, amend, hparam

N_SPARSE = 10  # the first layers keep only the strongest gates
_CUTOFF = 1.6448533535  # in standard deviations, which keeps 5%


def _same_in_every_layer(key: str) -> Codec:
    """Published files give `n_ff` as a list. If its widths differ, the tensors will not fit."""

    def read(file: Source) -> Any:
        return widths[0] if isinstance(widths := file.values[key], list) else widths

    return Codec(read, lambda hp: {key: hp.n_ff})


def _hf_n_layer_kv(file: Source) -> Any:
    return file.values["num_hidden_layers"] - file.values["num_kv_shared_layers"]


@dataclass(frozen=True)
class Gemma3nParams(WindowParams, TwoRopeParams):
    n_embd: int = amend(HParams, "n_embd", 32)
    n_layer: int = amend(HParams, "n_layer", 4)
    # Where no gate passes the cutoff, a norm with the usual epsilon would magnify rounding.
    eps: float = amend(HParams, "eps", 1e-2)
    tied: bool = amend(HParams, "tied", True)
    n_ff: int = hparam(
        32, gguf=_same_in_every_layer("feed_forward_length"), hf=_same_in_every_layer("intermediate_size")
    )
    # A folder has no embedding by layer for the image and audio tokens. A GGUF file has zeros there.
    n_vocab_text: int = hparam(
        288, gguf=Codec(lambda file: None), hf="vocab_size_per_layer_input", absent=lambda hp: hp["n_vocab"]
    )
    n_layer_kv: int = hparam(
        2,
        gguf=Codec(
            lambda file: file.values["block_count"] - int(file.values["attention.shared_kv_layers"]),
            lambda hp: {"attention.shared_kv_layers": hp.n_layer - hp.n_layer_kv},
        ),
        hf=Codec(_hf_n_layer_kv, lambda hp: {"num_kv_shared_layers": hp.n_layer - hp.n_layer_kv}),
    )
    cutoff: float = hparam(
        _CUTOFF,
        gguf=Codec(
            lambda file: file.values["activation_sparsity_scale"][0],
            lambda hp: {"activation_sparsity_scale": hp.by_layer(hp.cutoff, -math.inf)},
        ),
        hf=Codec(
            lambda file: NormalDist().inv_cdf(file.values["activation_sparsity_pattern"][0]),
            lambda hp: {"activation_sparsity_pattern": hp.by_layer(NormalDist().cdf(hp.cutoff), 0.0)},
        ),
        absent=_CUTOFF,
        high=5,
    )
    # llama.cpp fixes these two, and GGUF has no key for the second.
    n_embd_by_layer: int = hparam(256, gguf="embedding_length_per_layer_input", hf="hidden_size_per_layer_input")
    laurel_rank: int = hparam(64, hf="laurel_rank", absent=64)
    logit_cap: float = hparam(30.0, hf="final_logit_softcapping", absent=30.0)

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        # llama.cpp divides the variance by n - 1 and transformers by n. With this cutoff, both keep the same gates.
        derived = {"cutoff": _CUTOFF * math.sqrt(values["n_ff"] / max(1, values["n_ff"] - 1))}
        return (
            super().following(values, given)
            | derived
            | {"n_layer": values["n_layer_kv"] + 2, "n_vocab_text": values["n_vocab"]}
        )

    def check(self) -> None:
        super().check()
        self.require_multiple("n_layer_kv", "window_period")
        if self.n_layer_kv > self.n_layer:
            raise ModelError(f"n_layer_kv ({self.n_layer_kv}) must not exceed n_layer ({self.n_layer})")

    def by_layer(self, sparse: float, dense: float) -> list[float]:
        return [sparse if i < N_SPARSE else dense for i in range(self.n_layer)]
