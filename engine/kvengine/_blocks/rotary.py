"""The hyperparameters of rotary positions, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from kvengine._blocks.attention import AttentionParams
from kvengine._errors import ModelError
from kvengine._spec.hparams import Codec, Source, hparam
from kvengine._spec.memory import Rope

DIVISORS = "rope_freqs.weight"  # GGUF keeps the result of llama3 scaling, and not its parameters
_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
"""The usual ones. They are written out, since not every engine supposes them."""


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
    keys = {"rope_type": hp.rope_scaling, **(_YARN_BETAS if hp.rope_scaling == "yarn" else {})}
    in_both = {group + key: value for group in (hp.hf_rope_group, "rope_scaling.") for key, value in keys.items()}
    return {**in_both, "rope_scaling.type": hp.rope_scaling}


def _gguf_scaling(file: Source) -> Any:
    if DIVISORS in file.values:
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
        return {**_YARN_BETAS, "attention_factor": None, "attn_factor": 1, "ext_factor": 1}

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
