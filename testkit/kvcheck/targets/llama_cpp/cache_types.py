"""The types that llama.cpp takes for keys and values, and how it computes with them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kvcheck import AnyModel, Arithmetic, Unsupported
from kvcheck.ext import Options
from kvcheck.ext.llama_cpp import is_quantised
from kvengine import Blueprint, Model

GGML_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "f8_e4m3": 43,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "iq4_nl": 20,
}
_WEIGHTS = {"f32": 14, "f16": 3, "q8_0": 3, "q4_0": 2}
"""How much more often than the others each is drawn."""


def type_menu(model: AnyModel, in_build: Collection[str]) -> Mapping[str, Sequence[Any]]:
    names = [name for name in GGML_TYPES if name in in_build and (_is_quantisable(model) or not is_quantised(name))]
    return {
        "cache_type": [name for name in names for _ in range(_WEIGHTS.get(name, 1))],
        "cache_type_v": [None] * 7 * len(names) + names,
    }


def require_types(model: AnyModel, options: Options, in_build: Collection[str]) -> None:
    for name in types_of(options):
        if name not in in_build:
            raise Unsupported(f"this build of llama.cpp has no cache of {name}")
        if is_quantised(name) and not _is_quantisable(model):
            raise Unsupported("llama.cpp quantises a cache in blocks of 32, which do not divide this model's heads")


def types_of(options: Options) -> tuple[str, str]:
    """Of keys and of values. Without flash attention, values are stored transposed, and cannot be quantised."""
    keys = options["cache_type"]
    return keys, options.get("cache_type_v") or ("f16" if is_quantised(keys) and not flashes(options) else keys)


def flashes(options: Options) -> bool:
    """Whether flash attention is on. Like llama.cpp's `auto`, it is wherever nothing else would do."""
    is_needed = is_quantised(options.get("cache_type_v")) or options.get("split_mode") == "tensor"
    return bool(options["flash_attn"]) or is_needed


def arithmetic_of(model: AnyModel, options: Options, *, on_device: bool) -> Arithmetic:
    # Flash attention accumulates in half precision, and GELU comes from a half-precision table.
    half = (flashes(options) and bool(model.memory_spec.attention)) or "gelu" in _op_names(model) or on_device
    return Arithmetic(
        "f16" if half else "f32",
        f32_angles=True,
        half_sums=flashes(options),
        exact_halves=not on_device,
        rounds_batches=on_device,
        rounds_alone=True,
    )


def _is_quantisable(model: AnyModel) -> bool:
    return all(layer.key_width % 32 == layer.value_width % 32 == 0 for layer in model.memory_spec.attention)


@functools.lru_cache(maxsize=32)
def _op_names(model: AnyModel) -> frozenset[str]:
    return frozenset(node.op for node in Blueprint(model).plan.nodes) if isinstance(model, Model) else frozenset()
