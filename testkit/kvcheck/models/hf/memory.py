"""What a Hugging Face model remembers, read from its config: enough for the contract, but not for the exact oracle."""

from collections.abc import Mapping
from typing import Any

from kvcheck.models.hf.config import HEADS, KV_HEADS, POSITIONS, WIDTHS, WINDOWS, first_of, ropes
from kvcheck.models.hf.layers import COUNTS
from kvcheck.models.sizes import SOME_ROPE
from kvengine.ext import AttentionSpec, MemorySpec, StateSpec, Window

_STATE_ONLY = ("linear_attention", "mamba", "conv", "recurrent")


def memory_of(config: Mapping[str, Any]) -> MemorySpec:
    n_head = first_of(config, HEADS) or 1
    width = config.get("head_dim") or first_of(config, WIDTHS) // n_head
    rope = SOME_ROPE if ropes(config) or config.get("rotary_dim") else None
    attention, states = [], []
    for layer, kind in enumerate(_layer_kinds(config)):
        if kind in _STATE_ONLY or "hybrid" in kind:
            states.append(StateSpec(layer, "state", ()))
        if kind not in (*_STATE_ONLY, "mlp", "moe"):
            n_head_kv = first_of(config, KV_HEADS) or n_head
            attention.append(AttentionSpec(layer, n_head_kv, width, width, width**-0.5, rope, _window(config, kind)))
    limit = _position_limit(config) if attention else None
    return MemorySpec(tuple(attention), tuple(states), limit or MemorySpec().n_positions)


def _layer_kinds(config: Mapping[str, Any]) -> list[str]:
    kinds = first_of(config, ("layer_types", "layers_block_type", "attention_layers", "attn_layers"))
    if kinds:
        return list(kinds)
    if "rescale_every" in config or "qk_dim_factor" in config:  # RWKV and xLSTM do not name their layers
        return ["recurrent"] * first_of(config, COUNTS)
    kind = "sliding" if first_of(config, WINDOWS) else "chunked" if config.get("attention_chunk_size") else "full"
    return [kind] * first_of(config, COUNTS)


def _window(config: Mapping[str, Any], kind: str) -> Window | None:
    if "chunked" in kind:
        return Window(config["attention_chunk_size"], chunked=True)
    size = first_of(config, WINDOWS)
    return Window(size) if size and any(word in kind for word in ("sliding", "local", "compressed")) else None


def _position_limit(config: Mapping[str, Any]) -> int | None:
    """Past its threshold, a rotation that follows the length turns the earlier keys too, so no cache can agree."""
    for rope in ropes(config):
        if rope["rope_type"] in ("longrope", "dynamic"):
            return int(rope.get("original_max_position_embeddings") or config["max_position_embeddings"])
    length = None if ropes(config) else first_of(config, POSITIONS)
    return length if length and length > 0 else None
