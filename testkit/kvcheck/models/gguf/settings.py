"""Turning a user's settings into keys of GGUF metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvcheck.models.gguf.keys import USUAL
from kvcheck.models.settings import matched, require_counts
from kvcheck.models.sizes import NEVER_CROSSED, require_layers
from kvcheck.native.build import Build
from kvcheck.native.names import key_names
from kvengine import ModelError
from kvengine.ext import unknown

ROPE_SCALING: dict[str, dict[str, Any]] = {
    "none": {},
    "linear": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
    "yarn": {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
}
"""The keys that the setting `rope_scaling` stands for, as it does in an exact architecture."""
_TOP_K = "attention.indexer.top_k"
_ALIASES = {
    "n_layer": ("block_count",),
    "n_embd": ("embedding_length",),
    "n_head": ("attention.head_count",),
    "n_head_kv": ("attention.head_count_kv",),
    "n_vocab": ("vocab_size",),
    "window": ("attention.sliding_window",),
    "index_topk": (_TOP_K,),
}
_OPTIONAL: dict[str, Any] = {
    "attention.key_length": 0,
    "attention.value_length": 0,
    "leading_dense_block_count": 0,
    "rope.dimension_count": 0,
    "rope.freq_base": 0.0,
    "rope.scaling.type": "",
    "rope.scaling.factor": 0.0,
    "rope.scaling.original_context_length": 0,
    "ssm.inner_size": 0,
    "vocab_size": 0,
}
"""Keys that may be set on any model, each with a value of its type."""
_WIDTHS = re.compile(
    r"embedding_length|attention\.((key|value)_length|kv_lora_rank).*|rope\.dimension_.*|ssm\.(inner|state)_size"
)


@dataclass(frozen=True)
class Variant:
    """What the fuzzer draws. It is applied to the completed header, so that all variants share that work."""

    widen: int
    keys: Mapping[str, Any]
    """Those that change no tensor."""


def given_keys(
    arch: str, settings: Mapping[str, Any], metadata: Mapping[str, Any], build: Build | None
) -> tuple[dict[str, Any], Variant]:
    """A setting can be any key of the model or of the build. One whose type is known must have it."""
    prefix = f"{arch}.".replace("-", "_")
    settings = {key.replace("-", "_").removeprefix(prefix): value for key, value in settings.items()}
    require_counts(settings, ["widen"])
    widen = settings.pop("widen", 1)
    if (scaling := settings.pop("rope_scaling", "none")) not in tuple(ROPE_SCALING):
        raise ModelError(unknown("rope_scaling", scaling, ROPE_SCALING))
    known = {**dict.fromkeys(key_names(build) if build else ()), **USUAL, **_OPTIONAL, **metadata}
    given = matched(settings, known, _ALIASES)
    require_counts(given, ("block_count", "embedding_length", "vocab_size"))
    require_layers(given.get("block_count"), "block_count")
    given = {key: _typed(key, value, value if known[key] is None else known[key]) for key, value in given.items()}
    later = {key: value for key, value in ROPE_SCALING[scaling].items() if key not in given}
    if given.get(_TOP_K) == NEVER_CROSSED:
        later[_TOP_K] = given.pop(_TOP_K)
    return given, Variant(widen, later)


def widened(metadata: Mapping[str, Any], factor: int) -> dict[str, Any]:
    """For the setting `widen`. All widths grow alike, so that those that are sums of others stay so."""
    wider = {key: value for key, value in metadata.items() if _WIDTHS.fullmatch(key)}
    return {**metadata, **{k: [factor * n for n in v] if isinstance(v, list) else factor * v for k, v in wider.items()}}


def _typed(key: str, value: Any, sample: Any) -> Any:
    kind = type(next(iter(sample), 0) if isinstance(sample, list) else sample)
    items = value if isinstance(value, list) else [value]
    items = [float(item) if kind is float and type(item) is int else item for item in items]
    kinds = (int, bool) if key.endswith(("_pattern", ".types")) else {kind} & {int, float, bool, str}
    if not items or any(type(v) not in kinds or (type(v) is int and not 0 <= v < 2**31) for v in items):
        wanted = {int: "a whole number from 0", float: "a number", bool: "true or false"}.get(kind, "text")
        raise ModelError(f"{key} must be {wanted}, not {value!r}")
    return items if isinstance(value, list) else items[0]
