"""What a model remembers: enough for the contract, but not for the exact oracle."""

from collections.abc import Mapping
from typing import Any

from kvcheck.models.gguf.header import Header
from kvcheck.models.gguf.library import Observed
from kvcheck.models.sizes import BLOCK, NEVER_CROSSED, SOME_ROPE
from kvengine.ext import AttentionSpec, MemorySpec, StateSpec, Window


def memory_of(header: Header, observed: Observed) -> MemorySpec:
    """It does not say which of the layers have the window."""
    size = observed.window or ("kv_cache_iswa" in observed.classes and header.metadata.get("attention.sliding_window"))
    window = Window(size, chunked=header.arch == "llama4") if size else None
    learned = header.tensors.get("position_embd.weight")
    attention = []
    for layer in observed.attention:
        n_head, n_head_kv = (header.of_layer(f"attention.head_count{kind}", layer) or 1 for kind in ("", "_kv"))
        usual = header.metadata["embedding_length"] // n_head
        key, value = (header.metadata.get(f"attention.{part}_length", usual) for part in ("key", "value"))
        attention.append(AttentionSpec(layer, n_head_kv, key, value, key**-0.5, None if learned else SOME_ROPE, window))
    states = tuple(StateSpec(layer, "state", ()) for layer in observed.states)
    return MemorySpec(tuple(attention), states, learned[0] if learned else MemorySpec().n_positions)


def presumed(header: Header) -> Observed:
    """From the names of the tensors, where there is no llama.cpp to ask."""
    attention, states = [], []
    for layer in range(header.metadata["block_count"] - header.metadata.get("nextn_predict_layers", 0)):
        names = header.names_in(layer)
        if any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in names):
            states.append(layer)
        n_head, n_head_kv = (header.of_layer(f"attention.head_count{kind}", layer) for kind in ("", "_kv"))
        if n_head and n_head_kv != 0 and any(name.startswith("attn_output") for name in names):
            attention.append(layer)
    return Observed(header.metadata.get("attention.sliding_window", 0), (), (), attention, states)


def needed_options(header: Header, observed: Observed) -> Mapping[str, Any]:
    """Where attention selects among the keys, rounding them would change the selection, and so the logits."""
    block = header.metadata.get("attention.indexer.block_size") or (BLOCK if "kv_cache_dsv4" in observed.classes else 1)
    if "TOP_K" not in observed.ops or not 0 < header.metadata.get("attention.indexer.top_k", 0) * block < NEVER_CROSSED:
        return {}
    if "kv_cache_msa" in observed.classes:  # with other options it attends to every key, by design
        return {"cache_type": "f32", "flash_attn": True, "kv_unified": False}
    return {"cache_type": "f32", "flash_attn": False}
