"""Tiny values for the keys of GGUF metadata: those that describe one mechanism together, and any that is asked for."""

import re
from collections.abc import Mapping
from typing import Any

from kvcheck.models.sizes import BLOCK, HEAD_WIDTH, N_EXPERT, N_INDEXER_HEAD, N_VOCAB, TOP_K, WINDOW

EXPERTS = {
    "expert_count": N_EXPERT,
    "expert_used_count": N_EXPERT,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_shared_count": 1,
}
WINDOWS = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 24,
    "attention.value_length": 16,
    "attention.key_length_mla": 24,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 8,
}
DELTA_NET = {"full_attention_interval": 2, "ssm.inner_size": 64, "ssm.group_count": 2}
INDEXER = {
    "attention.indexer.head_count": N_INDEXER_HEAD,
    "attention.indexer.key_length": 64,  # llama.cpp mixes its keys with a Hadamard matrix of at least this size
    "attention.indexer.top_k": TOP_K,
}
_TOGETHER: tuple[tuple[str, Mapping[str, Any]], ...] = (
    (r"expert_(count|feed_forward_length|shared_count)", EXPERTS),
    (r"attention\.sliding_window", WINDOWS),
    (r"attention\.(key|value)_length_mla", LATENT),
    (r"full_attention_interval", DELTA_NET),
)
"""One key of a mechanism brings the others, which llama.cpp often takes to be optional."""

USUAL: Mapping[str, Any] = {
    **EXPERTS,
    **WINDOWS,
    **INDEXER,
    **dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"), 1e-5),
    **dict.fromkeys(("ssm.state_size", "wkv.head_size", "kda.head_dim"), HEAD_WIDTH),
    "xielu.alpha_n": 0.8,
    "xielu.alpha_p": 0.8,
    "xielu.beta": 0.5,
    "xielu.eps": -1e-6,
    "attention.clamp_kqv": 8.0,
    "attention.indexer.block_size": BLOCK,
    "attention.indexer.kpool": BLOCK,
    "expert_gating_func": 2,
    "hyper_connection.count": 4,
    "kda.gate_lower_bound": -0.2,
    "rope.dimension_sections": [4, 2, 2, 0],
    "rope.scaling.yarn_log_multiplier": 0.1,
    "shortconv.l_cache": 3,
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 4,
    "use_parallel_residual": True,
    "vocab_size_unpadded": N_VOCAB,
}
_BY_NAME: Mapping[str, Any] = {
    r"epsilon$": 1e-5,
    r"freq_base": 1e4,
    r"clamp|clip|capping|limit": 30.0,
    r"attention\.scale": HEAD_WIDTH**-0.5,
    r"scale$": 1.0,
    r"_norm$": True,
    r"dense_block|block_size": 1,
    r"length|rank|size|dim|extent|floor": HEAD_WIDTH,
    r"count|iterations": 2,
    r"": 1,
}
"""For any other key, such as one that is newer than this file. llama.cpp then corrects the type."""


def with_key(metadata: Mapping[str, Any], key: str) -> dict[str, Any]:
    """With a key that llama.cpp has asked for."""
    usual = {**USUAL, "ssm.inner_size": 2 * metadata["embedding_length"]}
    value = usual.get(key, next(value for pattern, value in _BY_NAME.items() if re.search(pattern, key)))
    return {key: value, **next((keys for pattern, keys in _TOGETHER if re.fullmatch(pattern, key)), {}), **metadata}
