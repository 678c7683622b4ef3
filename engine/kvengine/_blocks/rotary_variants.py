"""Rotary positions beyond the usual: llama3 scaling, a second base for windows, and a partly rotated head."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from kvengine._blocks.rotary import DIVISORS, RopeParams, hf_rope_value, hf_scaling_key
from kvengine._errors import ModelError
from kvengine._spec.hparams import Codec, Source, amend, hparam
from kvengine._spec.memory import Rope

_WINDOW_GROUP = "rope_parameters.sliding_attention."


@dataclass(frozen=True)
class LlamaRopeParams(RopeParams):
    """Adds llama3 scaling, which llama.cpp applies in the Llama family only."""

    rope_scaling: str = amend(
        RopeParams, "rope_scaling", choices=("none", "linear", "yarn", "llama3"), draws=("linear", "yarn", "llama3")
    )
    slow_turns: float = hparam(
        1.0, gguf=Codec(lambda file: None), hf=hf_scaling_key("low_freq_factor", "slow_turns", "llama3"), absent=1.0
    )
    fast_turns: float = hparam(
        4.0, gguf=Codec(lambda file: None), hf=hf_scaling_key("high_freq_factor", "fast_turns", "llama3"), absent=4.0
    )
    rope_divisors: tuple[float, ...] = hparam(
        (),
        gguf=Codec(
            lambda file: file.values[DIVISORS],
            lambda hp: {DIVISORS: hp.slowdowns()} if hp.rope_scaling == "llama3" else {},
        ),
        absent=(),
    )

    @classmethod
    def read(cls, source: Source) -> Self:
        hp = super().read(source)
        if source.format != "gguf" or not hp.rope_divisors:
            return hp
        # Where the usual parameters give the file's divisors, keep those, which a folder can hold too.
        usual = replace(hp, rope_divisors=(), rope_factor=max(1.0, *hp.rope_divisors))
        same = all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(usual.slowdowns(), hp.rope_divisors, strict=True))
        return usual if same else hp

    def check(self) -> None:
        super().check()
        if self.rope_divisors:
            self.require("rope_scaling", "llama3", "no other scaling has rope_divisors")
            self.require("rope_width", 2 * len(self.rope_divisors), "there is one of rope_divisors for each pair")

    def slowdowns(self) -> list[float]:
        if self.rope_scaling != "llama3":
            return super().slowdowns()
        turns = [rate * self.n_ctx_unscaled / math.tau for rate in Rope.of(self.rope_width, self.rope_base).frequencies]
        span = max(self.fast_turns - self.slow_turns, 1e-9)
        return list(self.rope_divisors) or [self._blended((self.fast_turns - n) / span) for n in turns]


@dataclass(frozen=True)
class TwoRopeParams(RopeParams):
    """Layers with a window have a base of their own, and are never scaled."""

    hf_rope_group = "rope_parameters.full_attention."

    window_rope_base: float = hparam(
        1000.0,
        gguf="rope.freq_base_swa",
        hf=Codec(
            lambda file: file.values.get(_WINDOW_GROUP + "rope_theta") or file.values["rope_local_base_freq"],
            lambda hp: {
                _WINDOW_GROUP + "rope_type": "default",
                _WINDOW_GROUP + "rope_theta": hp.window_rope_base,
                "rope_local_base_freq": hp.window_rope_base,
            },
        ),
        absent=10000.0,
        low=2,
    )

    @classmethod
    def read(cls, source: Source) -> Self:
        if source.values.get(_WINDOW_GROUP + "rope_type", "default") != "default":
            raise ModelError("rope scaling in sliding-window layers is not implemented")
        return super().read(source)

    def window_rope(self) -> Rope:
        return Rope.of(self.head_dim, self.window_rope_base)


def _gguf_fraction(file: Source) -> Any:
    keys = file.values
    width = keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"]
    return keys.get("rope.dimension_count", width) / width


def _hf_fraction(file: Source) -> Any:
    older = file.values.get("partial_rotary_factor") or file.values.get("rotary_pct")
    return hf_rope_value(file, "partial_rotary_factor") or older


@dataclass(frozen=True)
class PartialRopeParams(RopeParams):
    """Only the start of each head is rotated."""

    rope_fraction: float = hparam(
        0.25,
        gguf=Codec(_gguf_fraction, lambda hp: {"rope.dimension_count": hp.rope_width}),
        hf=Codec(
            _hf_fraction,
            lambda hp: dict.fromkeys(
                ("partial_rotary_factor", hp.hf_rope_group + "partial_rotary_factor"), hp.rope_fraction
            ),
        ),
        absent=0.25,
        high=1,
        draws=(0.5, 1.0),
    )

    @property
    def rope_width(self) -> int:
        return int(self.head_dim * self.rope_fraction + 1e-9)

    def check(self) -> None:
        super().check()
        if self.rope_width < 2 or self.rope_width % 2:
            raise ModelError(
                f"rope_fraction ({self.rope_fraction}) of head_dim ({self.head_dim}) must be a positive, even number"
            )
