"""The hyperparameters of rotary positions, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from kvengine._blocks.attention import AttentionParams
from kvengine._errors import ModelError
from kvengine._spec.hparams import Codec, Source, amend, hparam
from kvengine._spec.memory import Rope

_WINDOW_GROUP = "rope_parameters.sliding_attention."
_DIVISORS = "rope_freqs.weight"  # GGUF keeps the result of llama3 scaling, and not its parameters


def hf_rope_value(file: Source, *keys: str) -> Any:
    """Configs have kept these in several places."""
    groups = ("rope_scaling.", "rope_parameters.full_attention.", "rope_parameters.")
    return next((file.values[group + key] for group in groups for key in keys if group + key in file.values), None)


def hf_scaling_key(key: str, name: str, *kinds: str) -> Codec:
    """The field `name` of these kinds of scaling. It is written in the older spelling too, which mlx-lm reads."""

    def write(hp: "RopeParams") -> dict[str, Any]:
        groups = (hp.hf_rope_group, "rope_scaling.") if hp.rope_scaling in kinds else ()
        return {group + key: getattr(hp, name) for group in groups}

    return Codec(lambda file: hf_rope_value(file, key), write)


def _gguf_scaling_key(key: str, name: str, *kinds: str) -> Codec:
    return Codec(
        lambda file: file.values[f"rope.scaling.{key}"] or None,
        lambda hp: {f"rope.scaling.{key}": getattr(hp, name)} if hp.rope_scaling in kinds else {},
    )


def _hf_scaling(file: Source) -> Any:
    kind = hf_rope_value(file, "rope_type", "type")
    return "none" if kind == "default" else kind


def _hf_scaling_keys(hp: "RopeParams") -> dict[str, Any]:
    if hp.rope_scaling == "none":
        return {hp.hf_rope_group + "rope_type": "default"}
    return dict.fromkeys(
        (hp.hf_rope_group + "rope_type", "rope_scaling.rope_type", "rope_scaling.type"), hp.rope_scaling
    )


def _gguf_scaling(file: Source) -> Any:
    if _DIVISORS in file.values:
        return "llama3"
    return file.values.get("rope.scaling.type", "linear" if file.values.get("rope.scaling.factor") else "none")


@dataclass(frozen=True)
class RopeParams(AttentionParams):
    hf_rope_group: ClassVar[str] = "rope_parameters."

    rope_base: float = hparam(
        10000.0,
        gguf="rope.freq_base",
        hf=Codec(
            lambda file: (
                hf_rope_value(file, "rope_theta") or file.values.get("rotary_emb_base") or file.values["rope_theta"]
            ),
            lambda hp: {hp.hf_rope_group + "rope_theta": hp.rope_base, "rope_theta": hp.rope_base},
        ),
        absent=10000.0,
        low=2,
        draws=(100.0,),
    )
    rope_scaling: str = hparam(
        "none",
        gguf=Codec(_gguf_scaling, lambda hp: {"rope.scaling.type": hp.rope_scaling.replace("llama3", "none")}),
        hf=Codec(_hf_scaling, _hf_scaling_keys),
        absent="none",
        choices=("none", "linear", "yarn"),
        draws=("linear", "yarn"),
    )
    rope_factor: float = hparam(
        2.0,
        gguf=_gguf_scaling_key("factor", "rope_factor", "linear", "yarn"),
        hf=hf_scaling_key("factor", "rope_factor", "linear", "yarn", "llama3"),
        absent=lambda hp: 2.0 if hp["rope_scaling"] == "none" else 1.0,
        low=1,
    )
    n_ctx_unscaled: int = hparam(
        32,
        gguf=_gguf_scaling_key("original_context_length", "n_ctx_unscaled", "yarn", "llama3"),
        hf=hf_scaling_key("original_max_position_embeddings", "n_ctx_unscaled", "yarn", "llama3"),
        absent=lambda hp: {"yarn": hp["n_ctx_train"], "llama3": 8192}.get(hp["rope_scaling"], 32),
        high=2**31 - 1,
    )
    yarn_rounded: bool = hparam(True, hf=hf_scaling_key("truncate", "yarn_rounded", "yarn"), absent=True)

    @classmethod
    def read(cls, source: Source) -> Self:
        hp = super().read(source)
        for key, usual in hp._usual_yarn().items() if hp.rope_scaling == "yarn" else ():
            found = (
                hf_rope_value(source, key) if source.format == "hf" else source.values.get(f"rope.scaling.yarn_{key}")
            )
            if found not in (None, usual):
                raise ModelError(f"YaRN with a {key} of {found!r} is not implemented")
        return hp

    def _usual_yarn(self) -> dict[str, float | None]:
        return {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "attn_factor": 1, "ext_factor": 1}

    @property
    def rope_width(self) -> int:
        return self.head_dim

    def rope(self, *, interleaved: bool = False) -> Rope:
        plain = Rope.of(self.rope_width, self.rope_base, interleaved=interleaved)
        rates = tuple(rate / divisor for rate, divisor in zip(plain.frequencies, self.slowdowns(), strict=True))
        gain = (1 + 0.1 * math.log(self.rope_factor)) ** 2 if self.rope_scaling == "yarn" else 1.0
        return replace(plain, frequencies=rates, gain=gain)

    def slowdowns(self) -> list[float]:
        """What each pair's frequency is divided by."""
        n_pairs = self.rope_width // 2
        if self.rope_scaling != "yarn":
            return [self.rope_factor if self.rope_scaling == "linear" else 1.0] * n_pairs
        # Pairs that turn 32 times in the unscaled context keep their rate; those that turn once are slowed in full.
        first, last = (n_pairs * math.log(self.n_ctx_unscaled / (n * math.tau), self.rope_base) for n in (32, 1))
        if self.yarn_rounded:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.rope_width - 1)
        return [self._blended((i - first) / max(last - first, 1e-3)) for i in range(n_pairs)]

    def _blended(self, slowed: float) -> float:
        slowed = min(max(slowed, 0), 1)
        return 1 / (1 - slowed + slowed / self.rope_factor)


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
            lambda file: file.values[_DIVISORS],
            lambda hp: {_DIVISORS: hp.slowdowns()} if hp.rope_scaling == "llama3" else {},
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
