"""Shrinking the header of a GGUF file: its metadata by the names of the keys, and its tensors to match."""

import re
from collections.abc import Mapping
from typing import Any

from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.keys import INDEXER
from kvcheck.models.gguf.recipes import NOT_BY_LAYER, RWKV_WIDTHS
from kvcheck.models.gguf.shapes import reshaped
from kvcheck.models.sizes import (
    BLOCK,
    HEAD_WIDTH,
    N_EXPERT,
    N_INDEXER_HEAD,
    N_POSITIONS,
    N_VOCAB,
    ROPE_THRESHOLD,
    TOP_K,
    WINDOW,
    few_heads,
    few_layers,
    lowered,
)

_TO_CROSS = {
    r"attention\.(sliding_window|temperature_length)": WINDOW,
    r"attention\.indexer\.top_k": TOP_K,
    r"attention\.indexer\.(block_size|kpool)": BLOCK,
    r"nextn_predict_layers|hash_layer_count": 0,
}
"""Sizes that a case must cross, and layers that have no bearing on the memory."""
_CEILINGS = {
    **_TO_CROSS,
    r"rope\.scaling\.original_context_length": ROPE_THRESHOLD,
    r"context_length": N_POSITIONS,
    r"expert_count": N_EXPERT,
    r"expert_(shared|group|group_used)_count|experts_per_group": 1,
    r"expert_.*feed_forward_length": 32,
    r"feed_forward_length": 64,
    r".*_lora_rank|.*_extra_dim|embedding_length_per_layer_input|moe_latent_size": 16,
    r"ssm\.state_size|kda\.head_dim": HEAD_WIDTH,
    r"attention\.(key|value)_length(_swa|_mla)?": HEAD_WIDTH,
    r"attention\.indexer\.key_length": INDEXER["attention.indexer.key_length"],
    r"ple\.head_vocab_sizes": 31,
    r"ple\.head_offsets": 0,
    r"ssm\.time_step_rank": 4,
    r"ssm\.group_count": 2,
}
_LAYER_NUMBERS = ("ple.layers", "attention.kv_source_layers", "attention.indexer.source_layers")
_PERIODS = ("attention.sliding_window_pattern", "full_attention_interval", "interleave_moe_layer_step")
_BUILT_IN_PERIODS = {"gemma2": 2, "gpt-oss": 2, "gemma3n": 5, "gemma3": 6, "plamo3": 8}
"""Of windows, where a file names none. llama.cpp takes four for the others, and for layers without rotation."""
_FEWEST_LAYERS = {"llama4": 4, "smollm3": 4, "gemma3n": 22, "baichuan": 32}


def shrunk_header(old: Header, given: Mapping[str, Any]) -> Header:
    """`given` holds values that the user has chosen, which the derived ones follow."""
    kept = _kept_layers(old, given)
    n_layer = old.metadata["block_count"]
    new = {
        key: lowered(_CEILINGS, key, [value[i] for i in kept] if _is_by_layer(key, value, n_layer) else value)
        for key, value in old.metadata.items()
    }
    first_sharing = n_layer - old.metadata.get("attention.shared_kv_layers", 0)
    derived = {
        "leading_dense_block_count": sum(i < old.metadata.get("leading_dense_block_count", 0) for i in kept),
        "attention.shared_kv_layers": sum(i >= first_sharing for i in kept),
        "expert_used_count": (new | dict(given)).get("expert_count"),
        **{key: [kept.index(i) for i in old.metadata.get(key, ()) if i in kept] for key in _LAYER_NUMBERS},
        **_widths(old.metadata, new | dict(given), given),
    }
    new |= {key: value for key, value in derived.items() if old.metadata.get(key)}
    new |= {f"{key}_swa": new[key] for key, value in old.metadata.items() if old.metadata.get(f"{key}_swa") == value}
    new |= {"block_count": len(kept), "vocab_size": N_VOCAB, **given}
    return Header(old.arch, new, reshaped(old, Header(old.arch, new, {}), kept))


def crossable_header(old: Header, given: Mapping[str, Any]) -> Header:
    """For a model that is tiny already: it keeps its widths and its layers."""
    new = {key: lowered(_TO_CROSS, key, value) for key, value in old.metadata.items()}
    return Header(old.arch, {**new, "vocab_size": old.n_vocab, **given}, old.tensors)


def _is_by_layer(key: str, value: Any, n_layer: int) -> bool:
    return isinstance(value, list) and len(value) == n_layer and not re.search(NOT_BY_LAYER, key)


def _kept_layers(old: Header, given: Mapping[str, Any]) -> list[int]:
    values = {**old.metadata, **{key: given[key] for key in _PERIODS if key in given}}
    n_layer = values["block_count"]
    periods = [values[key] for key in _PERIODS if type(values.get(key)) is int and values[key] > 1]
    if values.get("attention.sliding_window") and "attention.sliding_window_pattern" not in values:
        periods.append(_BUILT_IN_PERIODS.get(old.arch, 4))
    periods += [_FEWEST_LAYERS[old.arch]] if old.arch in _FEWEST_LAYERS else []
    lists = [value for key, value in values.items() if _is_by_layer(key, value, n_layer)]
    kinds = [
        (
            old.names_in(i),
            *(bool(each[i]) for each in lists),
            *(i in values.get(key, ()) for key in _LAYER_NUMBERS),
            old.of_layer("attention.compress_ratios", i),
            *((i + 1) % period == 0 for period in periods),
            i >= n_layer - values.get("attention.shared_kv_layers", 0),
        )
        for i in range(max(n_layer - values.get("nextn_predict_layers", 0), 1))  # those layers only draft tokens
    ]
    return few_layers(kinds, periodic=bool(periods), count=given.get("block_count"))


def _widths(old: Mapping[str, Any], new: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    old_heads = _most(old.get("attention.head_count", 0)) or 1
    old_kv = _most(old.get("attention.head_count_kv", old_heads)) or old_heads
    n_head, n_head_kv = few_heads(old_heads, old_kv)
    n_head = _most(given.get("attention.head_count", 0)) or n_head
    n_head_kv = n_head if old_kv == old_heads or n_head % n_head_kv else n_head_kv
    width = given.get("embedding_length") or n_head * HEAD_WIDTH
    old_head_width = old.get("attention.key_length") or old["embedding_length"] // old_heads
    head_width = given.get("attention.key_length") or width // n_head
    share = old.get("rope.dimension_count", old_head_width) / old_head_width
    n_rotated = head_width // (1 if share >= 1 else 2 if share > 0.25 else 4)
    widths = {
        "embedding_length": width,
        "attention.head_count": _where_set(new.get("attention.head_count"), n_head),
        "attention.head_count_kv": _where_set(new.get("attention.head_count_kv"), n_head_kv),
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "rope.dimension_count": n_rotated,
        "rope.dimension_count_swa": new.get("attention.key_length_swa", head_width),
        "ssm.inner_size": 2 * width,
        "attention.indexer.head_count": n_head_kv if old.get("attention.indexer.block_size") else N_INDEXER_HEAD,
    }
    if old.get("attention.kv_lora_rank"):  # latent attention: a key is a part that is rotated and one that is not
        n_rotated = widths["rope.dimension_count"] = given.get("rope.dimension_count", HEAD_WIDTH // 2 if share else 0)
        latent = new["attention.kv_lora_rank"] if old.get("attention.key_length_mla") else HEAD_WIDTH
        widths |= {"attention.key_length": latent + n_rotated, "attention.value_length": latent}
        widths["attention.key_length_mla"] = HEAD_WIDTH + n_rotated
    if old.get("full_attention_interval") or (old.get("attention.recurrent_layers") and _has_square_states(old)):
        widths["ssm.inner_size"] = new["ssm.time_step_rank"] * new["ssm.state_size"]
    if old.get("wkv.head_size"):
        widths |= RWKV_WIDTHS
    widths["rope.dimension_sections"] = [*(len(range(i, n_rotated // 2, 3)) for i in range(3)), 0]
    return widths


def _has_square_states(old: Mapping[str, Any]) -> bool:
    """As a gated delta rule has, whose heads are as wide as its state."""
    inner, rank, state = (old.get(f"ssm.{key}", 0) for key in ("inner_size", "time_step_rank", "state_size"))
    return bool(0 < inner == rank * state != 2 * old["embedding_length"])


def _most(value: int | list[int]) -> int:
    return max(value) if isinstance(value, list) else value


def _where_set(value: Any, number: int) -> Any:
    """Zero marks a layer of another kind."""
    return [each and number for each in value] if isinstance(value, list) else number
