"""Tiny metadata for each of llama.cpp's architectures. llama.cpp itself then says which keys and tensors it lacks."""

import re
from collections.abc import Mapping
from typing import Any

from kvcheck.models.gguf.keys import DELTA_NET, EXPERTS, INDEXER, LATENT, WINDOWS
from kvcheck.models.sizes import BLOCK, HEAD_WIDTH, N_POSITIONS, N_VOCAB, TOP_K, WINDOW

_ENCODERS = (
    "bert clef clip eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 llama-embed modern-bert "
    "neo-bert nomic-bert nomic-bert-moe t5encoder wavtokenizer-dec"
)
NOT_CAUSAL = {
    **dict.fromkeys(_ENCODERS.split(), "it is an encoder, and has no cache"),
    **dict.fromkeys(("dream", "llada", "llada-moe", "rnd1"), "it is a diffusion model, and has no cache"),
    **dict.fromkeys(("kokoro", "tiny-voca"), "it makes speech, and has no cache"),
    **dict.fromkeys(("dflash", "eagle3", "gemma4-assistant"), "it drafts tokens from another model's states"),
    "pockettts": "it makes speech, and has no logits",
    "vllm-decision2": "it is a classifier, and has no logits",
    "t5": "it is an encoder and a decoder",
    "gptj": "llama.cpp has its name, and no implementation",
}

UNFIT = NOT_CAUSAL | {"chameleon": "most of its logits are masked with -FLT_MAX, which hides any error in the rest"}
NOT_BY_LAYER = r"^(rope|ple|engram|adapters)\.|source_layers|capping"
"""Keys with a list that is no list by layer, whatever its length."""
RWKV_WIDTHS = {"wkv.head_size": 64, "embedding_length": 128}
"""ggml's RWKV-7 kernel takes a head in whole vector steps, and writes past the end of a narrower one."""

_DENSE_FIRST = {"leading_dense_block_count": 1}
_UNGROUPED = {"attention.head_count_kv": 4}
_LISTED_WINDOW = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}
_STATE_FIRST = {"attention.head_count_kv": [0, 2]}
_NO_HEADS = {"attention.head_count": 0, "attention.head_count_kv": 0}
_DECOMPRESSED = _UNGROUPED | {"attention.key_length": 24, "attention.value_length": 16, "rope.dimension_count": 8}
_SPARSE = INDEXER | {"attention.q_lora_rank": 16}
_COMPRESSED = {
    "block_count": 3,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "rope.dimension_count": 8,
    "attention.indexer.top_k": TOP_K // BLOCK,
    "expert_gating_func": 4,
    "hash_layer_count": 0,
    "attention.compress_ratios": [0, 4, 128],
}
_N_GRAMS = {
    "ple.layers": [0],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 2,
    "ple.conv_kernel": 3,
    "ple.layer_multipliers": [1009, 2003, 3001],
    "ple.head_offsets": [0, 31, 68, 109],
    "ple.head_vocab_sizes": [31, 37, 41, 43],
}
"""An embedding of the last three tokens, by their hashes. The memory has to keep those tokens."""

_TRAITS: tuple[tuple[str, Mapping[str, Any]], ...] = (
    (
        "afmoe arctic bailingmoe bailingmoe2 dbrx deepseek deepseek2 deepseek2-ocr deepseek32 dots1 glm-dsa gpt-oss "
        "grok jamba kimi-linear llama4 mimo2 minimax-m2 mistral4 qwen3next smallthinker step35",
        EXPERTS,
    ),
    ("afmoe bailingmoe2 deepseek deepseek2 deepseek2-ocr deepseek32 dots1 exaone-moe glm-dsa glm4moe", _DENSE_FIRST),
    ("ernie4_5-moe kimi-linear lfm2moe", _DENSE_FIRST),
    ("afmoe cohere2 exaone-moe gemma2 gemma3 gpt-oss olmo2 plamo3 smallthinker", WINDOWS),
    ("gemma4 mimo2 step35", _LISTED_WINDOW),
    ("granitehybrid jamba lfm2 lfm2moe lfm3 plamo2", _STATE_FIRST),
    ("arwkv7 mamba rwkv6 rwkv7", _NO_HEADS),
    ("deepseek2 deepseek32 glm-dsa kimi-linear mistral4", LATENT),
    ("minicpm3 plm", _DECOMPRESSED),
    ("qwen35 qwen35moe qwen3next", DELTA_NET),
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
    ("dots1 hy_v4 minimax-m2 smallthinker", {"expert_gating_func": 2}),
    ("paddleocr", {"rope.dimension_sections": [4, 2, 2, 0]}),
    ("plamo2", {"ssm.group_count": 0}),
    ("arwkv7 rwkv7", RWKV_WIDTHS),
    ("rwkv7", {"attention.gate_lora_rank": 16}),
    ("chameleon", {"vocab_size": 8224}),  # its graph masks a fixed range of image tokens
    ("mpt jais", {"attention.max_alibi_bias": 8.0}),
    ("lfm3", {"attention.sliding_window_pattern": [False, True]}),
    ("cohere2moe", {"attention.layer_norm_epsilon": 1e-5}),
    ("laguna mellum", WINDOWS),
    ("minimax-01", {"full_attention_interval": 2}),
    ("clover_moe qwen4exp zonos3", DELTA_NET),
    ("bailingmoe3 dots3note glm5-next hy_v4 kimi-k3 kimi-k31 mistral-large4 xing4_0", LATENT),
    ("bailingmoe3 glm5-next kimi-k3 kimi-k31", {"attention.head_count_kv": [0, 1]}),
    ("hy_v4 kimi-k31 mistral-large4", _SPARSE),
    ("dots3note", {"attention.key_length_swa": 24, "attention.key_length_mla_swa": 24}),
    ("dots3note", {"attention.indexer.types": [False, True]}),
    ("hy_v4 minimax-m3", {"attention.indexer.types": [True, False]}),
    ("glm5-next", {"rope.dimension_count": 0, "attention.key_length": 16, "attention.key_length_mla": 16}),
    ("zonos3", {"ssm.group_count": 4}),
    ("minimax-m3", {"attention.indexer.top_k": 3, "attention.indexer.head_count": 2}),
    ("qwen4exp", EXPERTS | _N_GRAMS | {"attention.compress_ratios": [0, BLOCK]}),
    ("deepseek4", _COMPRESSED),
    ("deepseek41", _COMPRESSED | {"attention.compress_ratios": [0, 2, 1]}),
    ("deepseek41", {"attention.kv_source_layers": [1, 2], "attention.indexer.source_layers": [1, 2]}),
    ("deepseek41", _N_GRAMS | {"engram.token_map": list(range(N_VOCAB))}),
    ("mistral-large4", {"block_count": 3, "attention.kv_source_map": [0, 1, 1], "attention.indexer.types": [1, 1, 0]}),
    ("beam", {"attention.temperature_length": WINDOW}),
    ("metis16", EXPERTS | _STATE_FIRST | {"block_count": 4}),
    ("nanbeige", {"num_loops": 2}),
    ("hrm_text", {"hrm.layers_per_stack": 1, "hrm.h_cycles": 1, "hrm.l_cycles": 1}),
    ("inkling2_loop", {"loop.start": 1, "loop.end": 2}),
    ("zaya1", EXPERTS | {"expert_used_count": 1, "ssm.conv_kernel": 2}),
    ("qwen3tts", {"vocab_size": 3104}),
)
"""Each is for the architectures that it names. Those with "moe" in their name have experts too."""

_SPARSE_LATENT = LATENT | _SPARSE | {"expert_gating_func": 2, "attention.indexer.types": [True, True]}
FAMILIES: tuple[Mapping[str, Any], ...] = (
    {},
    _SPARSE_LATENT,
    _SPARSE_LATENT | {"attention.head_count_kv": [0, 1]},
    DELTA_NET | {"attention.compress_ratios": [0, BLOCK]},
    DELTA_NET | {"ssm.group_count": 4},
    _STATE_FIRST | {"block_count": 4, "attention.sliding_window_pattern": [False, True]},
    _COMPRESSED,
)
"""An architecture that is newer than this file is mostly a relative of an older one. These are tried in turn."""

_COMPANIONS = (
    ("falcon-h1 granitehybrid nemotron_h nemotron_h_moe", "ssm_conv1d", "ssm_conv1d.bias"),
    ("qwen35 qwen35moe qwen3next", "ssm_conv1d", "attn_qkv.weight attn_gate.weight"),
    ("kimi-k31", "attn_kv_a_norm", "attn_q_a_norm.weight"),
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


def recipe(arch: str, given: Mapping[str, Any], family: Mapping[str, Any] = FAMILIES[0]) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "vocab_size": N_VOCAB,
        "context_length": N_POSITIONS,
        "block_count": 2,
        "embedding_length": 4 * HEAD_WIDTH,
        "feed_forward_length": 64,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
    }
    metadata |= {**(EXPERTS if "moe" in arch else {}), **family}
    for names, trait in _TRAITS:
        metadata |= trait if arch in names.split() else {}
    metadata["block_count"] += given.get("nextn_predict_layers", 0)  # it counts the layers that only draft tokens
    n_layer = given.get("block_count", metadata["block_count"])
    metadata = {
        key: (value * n_layer)[:n_layer] if isinstance(value, list) and not re.search(NOT_BY_LAYER, key) else value
        for key, value in metadata.items()
    }
    return metadata | ({"expert_used_count": given["expert_count"]} if "expert_count" in given else {}) | dict(given)
