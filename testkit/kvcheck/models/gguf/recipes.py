"""Tiny metadata for each of llama.cpp's architectures. llama.cpp itself then says which keys and tensors it lacks."""

from collections.abc import Mapping
from typing import Any

from kvcheck.models.sizes import HEAD_WIDTH, N_EXPERT, N_POSITIONS, N_VOCAB, WINDOW

_ENCODERS = (
    "bert clip eurobert gemma-embedding jina-bert-v2 jina-bert-v3 llama-embed modern-bert neo-bert nomic-bert "
    "nomic-bert-moe t5encoder wavtokenizer-dec"
)
NOT_CAUSAL = {
    **dict.fromkeys(_ENCODERS.split(), "it is an encoder, and has no cache"),
    **dict.fromkeys(("dream", "llada", "llada-moe", "rnd1"), "it is a diffusion model, and has no cache"),
    "t5": "it is an encoder and a decoder",
    "gptj": "llama.cpp has its name, and no implementation",
}

UNFIT = NOT_CAUSAL | {"chameleon": "most of its logits are masked with -FLT_MAX, which hides any error in the rest"}
RWKV_WIDTHS = {"wkv.head_size": 64, "embedding_length": 128}
"""ggml's RWKV-7 kernel takes a head in whole vector steps, and writes past the end of a narrower one."""

_EXPERTS = {
    "expert_count": N_EXPERT,
    "expert_used_count": N_EXPERT,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "expert_shared_count": 1,
}
_DENSE_FIRST = {"leading_dense_block_count": 1}
_UNGROUPED = {"attention.head_count_kv": 4}
_WINDOW = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
_LISTED_WINDOW = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}
_STATE_FIRST = {"attention.head_count_kv": [0, 2]}
_NO_HEADS = {"attention.head_count": 0, "attention.head_count_kv": 0}
_LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 24,
    "attention.value_length": 16,
    "attention.key_length_mla": 24,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 8,
}
_DECOMPRESSED = _UNGROUPED | {"attention.key_length": 24, "attention.value_length": 16, "rope.dimension_count": 8}
_DELTA_NET = {"full_attention_interval": 2, "ssm.inner_size": 64, "ssm.group_count": 2}

_TRAITS: tuple[tuple[str, Mapping[str, Any]], ...] = (
    (
        "afmoe arctic bailingmoe bailingmoe2 dbrx deepseek deepseek2 deepseek2-ocr deepseek32 dots1 glm-dsa gpt-oss "
        "grok jamba kimi-linear llama4 mimo2 minimax-m2 mistral4 qwen3next smallthinker step35",
        _EXPERTS,
    ),
    ("afmoe bailingmoe2 deepseek deepseek2 deepseek2-ocr deepseek32 dots1 exaone-moe glm-dsa glm4moe", _DENSE_FIRST),
    ("ernie4_5-moe kimi-linear lfm2moe", _DENSE_FIRST),
    ("afmoe cohere2 exaone-moe gemma2 gemma3 gpt-oss olmo2 plamo3 smallthinker", _WINDOW),
    ("gemma4 mimo2 step35", _LISTED_WINDOW),
    ("granitehybrid jamba lfm2 lfm2moe plamo2", _STATE_FIRST),
    ("arwkv7 mamba rwkv6 rwkv7", _NO_HEADS),
    ("deepseek2 deepseek32 glm-dsa kimi-linear mistral4", _LATENT),
    ("minicpm3 plm", _DECOMPRESSED),
    ("qwen35 qwen35moe qwen3next", _DELTA_NET),
    ("kimi-linear", {"attention.head_count_kv": [0, 1]}),
    (
        "nemotron_h nemotron_h_moe",
        {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "feed_forward_length": [0, 0, 64]},
    ),
    ("arwkv7 rwkv6qwen2", {"token_shift_count": 1}),
    ("chameleon deepseek2-ocr dots1 jais2 olmoe", _UNGROUPED),
    ("llama4 smollm3", {"block_count": 4}),  # every fourth layer has no rotation
    ("baichuan", {"block_count": 32, "embedding_length": 32, "attention.head_count": 2}),  # only 32 layers rotate
    ("gemma3n", {"block_count": 22}),  # the first 20 always have keys of their own
    ("grok minicpm", {"embedding_scale": 1.0}),
    ("dots1 minimax-m2 smallthinker", {"expert_gating_func": 2}),
    ("paddleocr", {"rope.dimension_sections": [4, 2, 2, 0]}),
    ("plamo2", {"ssm.group_count": 0}),
    ("arwkv7 rwkv7", RWKV_WIDTHS),
    ("rwkv7", {"attention.gate_lora_rank": 16}),
    ("chameleon", {"vocab_size": 8224}),  # its graph masks a fixed range of image tokens
    ("mpt jais", {"attention.max_alibi_bias": 8.0}),
)
"""Each is for the architectures that it names. Those with "moe" in their name have experts too."""

_ON_REQUEST: Mapping[str, Any] = {
    **dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"), 1e-5),
    **{f"attention.{name}_lora_rank": 16 for name in ("q", "kv", "decay", "iclr", "value_residual_mix")},
    **dict.fromkeys(("time_mix_extra_dim", "time_decay_extra_dim", "embedding_length_per_layer_input"), 16),
    **dict.fromkeys(("ssm.state_size", "wkv.head_size", "kda.head_dim"), HEAD_WIDTH),
    **{f"attention.{name}": HEAD_WIDTH for name in ("key_length_swa", "value_length_swa", "indexer.key_length")},
    **dict.fromkeys(("logit_scale", "expert_group_scale"), 1.0),
    "xielu.alpha_n": 0.8,
    "xielu.alpha_p": 0.8,
    "xielu.beta": 0.5,
    "xielu.eps": -1e-6,
    **_EXPERTS,
    **_WINDOW,
    "attention.clamp_kqv": 8.0,
    "attention.indexer.head_count": 4,
    "attention.indexer.top_k": 2048,
    "expert_gating_func": 2,
    "experts_per_group": 1,
    "interleave_moe_layer_step": 1,
    "rope.dimension_sections": [4, 2, 2, 0],
    "rope.scaling.yarn_log_multiplier": 0.1,
    "shortconv.l_cache": 3,
    "ssm.conv_kernel": 4,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 4,
    "use_parallel_residual": True,
}

_COMPANIONS = (
    ("falcon-h1 granitehybrid nemotron_h nemotron_h_moe", "ssm_conv1d", "ssm_conv1d.bias"),
    ("qwen35 qwen35moe qwen3next", "ssm_conv1d", "attn_qkv.weight attn_gate.weight"),
    ("phi3", "attn_output", "attn_qkv.weight"),
    ("gemma4", "attn_output", "attn_v.weight"),
    ("mimo2", "attn_output", "attn_sinks.weight"),
    ("mimo2 step35", "attn_output", "ffn_gate_inp.weight ffn_gate_exps.weight ffn_up_exps.weight ffn_down_exps.weight"),
    ("rwkv6", "time_mix_w1", "time_mix_lerp_fused.weight"),
)
"""llama.cpp loads these architectures without the last tensors, which every layer that has the first one needs."""


def companions(arch: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for names, leader, others in _COMPANIONS:
        if arch in names.split():
            found.setdefault(f"{leader}.weight", []).extend(others.split())
    return found


def on_request(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that are added only if llama.cpp asks for them."""
    return {**_ON_REQUEST, "ssm.inner_size": 2 * metadata["embedding_length"]}


def recipe(arch: str, given: Mapping[str, Any]) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "vocab_size": N_VOCAB,
        "context_length": N_POSITIONS,
        "block_count": 2,
        "embedding_length": 4 * HEAD_WIDTH,
        "feed_forward_length": 64,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
    }
    metadata |= _EXPERTS if "moe" in arch else {}
    for names, trait in _TRAITS:
        metadata |= trait if arch in names.split() else {}
    n_layer = given.get("block_count", metadata["block_count"])
    metadata = {
        key: (value * n_layer)[:n_layer] if isinstance(value, list) and not key.startswith("rope") else value
        for key, value in metadata.items()
    }
    return metadata | ({"expert_used_count": given["expert_count"]} if "expert_count" in given else {}) | dict(given)
