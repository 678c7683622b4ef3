"""Gemma 4's hyperparameters. `head_dim` and `n_head_kv` are those of the layers with a window."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from kvengine.ext import (
    Codec,
    HParams,
    ModelError,
    Rope,
    Source,
    TwoRopeParams,
    WindowParams,
    amend,
    hf_rope_value,
    hparam,
    null_for_zero,
)

_KV_HEADS, _DIVISORS, _NEVER = "attention.head_count_kv", "rope_freqs.weight", 1e30


def _of_layer(key: str, layer: int, name: str) -> Codec:
    """Reads a number that may be given by layer. The first layer has a window, and the last has none."""
    return Codec(
        lambda file: value[layer] if isinstance(value := file.values[key], list) else value,
        lambda hp: {key: [getattr(hp.of_layer(i), name) for i in range(hp.n_layer)]},
    )


def _widths(suffix: str, name: str) -> Codec:
    keys = [key + suffix for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")]
    return Codec(lambda file: file.values[keys[0]], lambda hp: dict.fromkeys(keys, getattr(hp, name)))


def _in_full_layers(key: str, by_layer: str, name: str) -> Codec:
    """Published configs have `key`. transformers saves a config for each layer instead."""

    def read(file: Source) -> Any:
        found = (v for k, v in file.values.items() if k.startswith("per_layer_config.") and k.endswith(by_layer))
        return next(found, file.values.get(key))

    return Codec(read, lambda hp: {key: getattr(hp, name)})


def _n_layer_kv(n_layer: str, n_shared: str) -> Codec:
    return Codec(
        lambda file: file.values[n_layer] - file.values.get(n_shared, 0),
        lambda hp: {n_shared: hp.n_layer - hp.n_layer_kv},
    )


@dataclass(frozen=True)
class Gemma4Params(WindowParams, TwoRopeParams):
    n_layer: int = amend(HParams, "n_layer", 4)
    tied: bool = amend(HParams, "tied", True)
    n_head_kv: int = amend(TwoRopeParams, "n_head_kv", gguf=_of_layer(_KV_HEADS, 0, "n_head_kv"))
    head_dim: int = amend(TwoRopeParams, "head_dim", gguf=_widths("_swa", "head_dim"), draws=(32,))
    full_head_dim: int = hparam(
        32,
        gguf=_widths("", "full_head_dim"),
        hf=_in_full_layers("global_head_dim", ".head_dim", "full_head_dim"),
        high=2048,
    )
    keys_as_values: bool = hparam(
        False,
        gguf=Codec(lambda file: any(f"blk.{i}.attn_v.weight" not in file.tensors for i in _with_keys(file))),
        hf="attention_k_eq_v",
        absent=False,
        draws=(True,),
    )
    full_n_head_kv: int = hparam(
        2,
        gguf=_of_layer(_KV_HEADS, -1, "n_head_kv"),
        hf=_in_full_layers("num_global_key_value_heads", ".num_key_value_heads", "full_n_head_kv"),
        absent=lambda hp: hp["n_head_kv"],
    )
    rope_base: float = amend(TwoRopeParams, "rope_base", 1000.0)
    window_rope_base: float = amend(TwoRopeParams, "window_rope_base", 10000.0)
    rope_scaling: str = amend(TwoRopeParams, "rope_scaling", gguf=None, hf=None, choices=("none",), draws=())
    rope_fraction: float = hparam(
        0.25,
        gguf=Codec(
            lambda file: file.values[_DIVISORS].count(1) / len(file.values[_DIVISORS]),
            lambda hp: {_DIVISORS: [1.0 if rate else _NEVER for rate in hp.rope().frequencies]},
        ),
        hf=Codec(
            lambda file: hf_rope_value(file, "partial_rotary_factor"),
            lambda hp: {hp.hf_rope_group + "partial_rotary_factor": hp.rope_fraction},
        ),
        high=1,
        draws=(0.5, 1.0),
    )
    n_layer_kv: int = hparam(
        2,
        gguf=_n_layer_kv("block_count", "attention.shared_kv_layers"),
        hf=_n_layer_kv("num_hidden_layers", "num_kv_shared_layers"),
        draws=(4,),
    )
    n_ff: int = hparam(64, gguf=_of_layer("feed_forward_length", 0, "n_ff"), hf="intermediate_size")
    double_ff: bool = hparam(
        False,
        gguf=Codec(lambda file: isinstance(widths := file.values["feed_forward_length"], list) and len({*widths}) > 1),
        hf="use_double_wide_mlp",
        absent=False,
    )
    n_embd_by_layer: int = hparam(16, gguf="embedding_length_per_layer_input", hf="hidden_size_per_layer_input", low=0)
    logit_cap: float = hparam(
        30.0,
        gguf="final_logit_softcapping",
        hf=null_for_zero("final_logit_softcapping", "logit_cap"),
        absent=0.0,
        low=0,
    )

    @classmethod
    def following(cls, values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        full_n_head_kv = 1 if values["keys_as_values"] else values["n_head_kv"]
        return super().following(values, given) | {
            "full_head_dim": 2 * values["head_dim"],
            "full_n_head_kv": full_n_head_kv,
        }

    def check(self) -> None:
        super().check()
        self.require_multiple("n_layer", "window_period")
        self.require_multiple("n_layer_kv", "window_period")
        self.require_multiple("n_head", "full_n_head_kv")
        self.require_multiple("full_head_dim", 2)
        if self.window_period < 2 or self.n_layer_kv > self.n_layer:
            raise ModelError("window_period must be 2 or more, and n_layer_kv must not exceed n_layer")
        if not self.keys_as_values:
            self.require("full_n_head_kv", self.n_head_kv, "transformers has no other without keys_as_values")

    def of_layer(self, layer: int) -> Self:
        """With this layer's heads and feed-forward width."""
        hp = replace(self, n_ff=2 * self.n_ff) if self.double_ff and layer >= self.n_layer_kv else self
        return hp if self.window_of(layer) else replace(hp, head_dim=self.full_head_dim, n_head_kv=self.full_n_head_kv)

    def rope(self, *, interleaved: bool = False) -> Rope:
        """The slow pairs stand still, and the others keep the rates that they have in a whole head."""
        whole = Rope.of(self.full_head_dim, self.rope_base)
        n_turning = int(self.rope_fraction * self.full_head_dim // 2)
        return replace(whole, frequencies=tuple(rate * (i < n_turning) for i, rate in enumerate(whole.frequencies)))


def _with_keys(file: Source) -> list[int]:
    return [int(name.split(".")[1]) for name in file.tensors if name.endswith(".attn_k.weight")]
