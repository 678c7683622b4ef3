"""Shrinking a Hugging Face config. The rules go by the names of its keys, and know no model type."""

import re
from collections.abc import Mapping
from typing import Any

from kvcheck.models.hf.layers import COUNTS, with_few_layers
from kvcheck.models.sizes import (
    HEAD_WIDTH,
    N_EXPERT,
    N_POSITIONS,
    N_VOCAB,
    ROPE_THRESHOLD,
    TOP_K,
    WINDOW,
    few_heads,
    lowered,
)
from kvcheck.models.tokenizer import tiny_tokenizer

Config = dict[str, Any]

WIDTHS = ("hidden_size", "d_model", "n_embd", "emb_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads")
WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size", "local_attention")
POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_HEAD_WIDTHS = ("head_dim", "kv_channels", "d_head", "dim_head", "d_kv", "attention_head_size")
_USED_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "moe_top_k", "top_k_experts")

_CEILINGS = {
    "|".join((*WINDOWS, "attention_chunk_size", "local_attention_window_len", "index_compression")): WINDOW,
    r"(mamba_)?chunk_size|block_size|.*attn_chunk_length|heavily_compressed_attention": WINDOW,
    r"index_topk": TOP_K // 2,
    r"floor_scale|log_scaling_n_floor|rel_extent": 2 * WINDOW,
    r"original_max_position_embeddings": ROPE_THRESHOLD,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": N_EXPERT,
    r"(moe_)?n(um)?_shared_experts|n_group|topk_group|num_expert_group": 1,
    r"num_encoder_layers|depth": 1,
    r"(moe|expert|shared).*_(intermediate|hidden)_size": 32,
    r".*(intermediate|ffn_hidden|feed_forward)_size.*|.*ffn_dim|n_inner|dff|d_ff|d_inner|dim_ff|mlp_dim": 64,
    r".*_rank|.*lowrank|router_hidden_size|hidden_size_per_layer_input|moe_latent_size|.*multiple_of": 16,
    r".*(d_state|state_size)|linear_.*head_dim|(index|indexer|swa|v|qk_nope)_head_dim": HEAD_WIDTH,
    r"qk_rope_head_dim|rotary_dim|d_rel": HEAD_WIDTH // 2,
    r"(index|indexer|linear)_n(um)?_heads|linear_num_value_heads|.*(en|de)coder_attention_heads": 4,
    r"linear_num_key_heads|o_groups|(mamba_)?n_?groups": 2,
    r".*embedding_size|.*embed_dim|prompt_mid_dim|out_hidden_size|.*_channels?|downsample_hidden_size": 32,
    r"image_size|crop_size|hidden_size_global": 64,
    r".+_vocab(_size)?|ngram_vocab_size_base|audio_vocab_size": N_VOCAB,
}
_FOLLOW_THE_VOCABULARY = r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?"
_DROPPED = ("auto_map", "quantization_config", "dtype", "torch_dtype", "_name_or_path", "transformers_version")


def shrunk(config: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    """`given` holds values that the user has chosen, which the derived ones follow."""
    old = {key: value for key, value in config.items() if key not in _DROPPED}
    new = old | with_few_layers(old, given)
    for key, value in new.items():
        if key == "per_layer_config" and value:
            continue
        new[key] = shrunk(value, {}) if isinstance(value, dict) else lowered(_CEILINGS, key, value)
    new |= given
    for rule in (_vocabulary, _attention, _state_space, _experts, _positions):
        new |= {key: value for key, value in rule(old, new, given).items() if _is_in_use(old, key)} | dict(given)
    if new.get("per_layer_config"):
        layers = new["per_layer_config"].items()
        new["per_layer_config"] = {layer: _of_layer(own, old, new) for layer, own in layers}
    if "is_decoder" in old:
        new["is_decoder"] = given.get("is_decoder", True)
    return new


def around(tiny_text: Config, config: Mapping[str, Any]) -> Config:
    """Shrinks a config that nests a language model, so that its other towers still feed that."""
    new, old_width = shrunk(config, {}), first_of(config["text_config"], WIDTHS)
    for name, tower in config.items():
        if isinstance(tower, dict):
            outputs = [key for key, value in tower.items() if value == old_width and re.search("out|text|proj", key)]
            new[name] |= dict.fromkeys(outputs, first_of(tiny_text, WIDTHS))
    return new | {"text_config": tiny_text}


def first_of(config: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def ropes(config: Mapping[str, Any]) -> list[Config]:
    """The model's rotation, or one for each kind of layer."""
    parameters = config.get("rope_parameters") or {}
    return (
        [parameters] if "rope_type" in parameters else [each for each in parameters.values() if isinstance(each, dict)]
    )


def _is_in_use(config: Config, key: str) -> bool:
    """None mostly switches a feature off. For these keys, it stands for a value that many models fail to work out."""
    return config.get(key) is not None or (key in config and key in ("head_dim", *KV_HEADS, *_USED_EXPERTS))


def _of_layer(own: Config, old: Config, new: Config) -> Config:
    """A layer's own sizes: the model's new ones, doubled or halved where the layer's were."""
    scaled = dict(own)
    for key, value in own.items():
        if all(type(number) is int for number in (value, old.get(key), new.get(key))):
            scaled[key] = (
                new[key] * 2 if value >= 2 * old[key] else max(new[key] // 2, 1) if 2 * value <= old[key] else new[key]
            )
    if "qk_nope_head_dim" in own:
        scaled["head_dim"] = scaled["qk_nope_head_dim"] + (new | scaled)["qk_rope_head_dim"]
    return scaled


def _vocabulary(old: Config, new: Config, given: Mapping[str, Any]) -> Config:
    n_vocab = given.get("vocab_size", N_VOCAB)
    changes: Config = {key: n_vocab for key in old if re.fullmatch(_FOLLOW_THE_VOCABULARY, key)}
    special = [key for key in old if re.fullmatch(r".*_token_(id|index)", key)]
    changes |= {key: max(n_vocab - 1 - i, 0) for i, key in enumerate(special)}
    changes |= {key: [] for key in old if key.endswith("suppress_tokens")}
    if tokenizer := tiny_tokenizer(n_vocab):
        changes |= {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos, "pad_token_id": tokenizer.pad}
    return changes


def _attention(old: Config, new: Config, given: Mapping[str, Any]) -> Config:
    n_head = first_of(old, HEADS) or 1
    n_head, n_head_kv = few_heads(n_head, first_of(old, KV_HEADS) or n_head)
    n_head, n_head_kv = first_of(given, HEADS) or n_head, first_of(given, KV_HEADS) or n_head_kv
    if not first_of(given, KV_HEADS) and (n_head % n_head_kv or first_of(old, KV_HEADS) == first_of(old, HEADS)):
        n_head_kv = n_head
    width = first_of(given, WIDTHS) or n_head * HEAD_WIDTH
    head_width = first_of(given, _HEAD_WIDTHS) or width // n_head
    changes = dict.fromkeys(WIDTHS, width) | dict.fromkeys((*HEADS, "swa_num_attention_heads"), n_head)
    changes |= dict.fromkeys((*KV_HEADS, "swa_num_key_value_heads", "num_query_groups"), n_head_kv)
    changes |= dict.fromkeys((*_HEAD_WIDTHS, "query_pre_attn_scalar"), head_width)
    for times in (1, 2):
        multiple = times * (first_of(old, WIDTHS) or 0)
        changes |= {
            key: times * width for key, value in old.items() if value and value == multiple and _is_a_width(key)
        }
    changes["attention_head_dim"] = changes.get("attention_hidden_size", width) // n_head
    if "kv_n_heads" in (old.get("attn_config") or {}):
        changes["attn_config"] = new["attn_config"] | {"kv_n_heads": n_head_kv}
    if "num_attention_heads_per_layer" in old:
        changes["num_attention_heads_per_layer"] = [n_head] * first_of(new, COUNTS)
    if old.get("qk_nope_head_dim") is not None:  # latent attention
        changes["qk_head_dim"] = new["qk_nope_head_dim"] + new.get("qk_rope_head_dim", 0)
        if old.get("head_dim") == old["qk_nope_head_dim"] + old.get("qk_rope_head_dim", 0):
            changes["head_dim"] = changes["qk_head_dim"]
        elif old.get("head_dim") == old.get("qk_rope_head_dim"):
            changes["head_dim"] = new.get("qk_rope_head_dim")
    return changes


def _is_a_width(key: str) -> bool:
    return bool(
        re.fullmatch(
            r"(?!.*(expert|moe|ffn|intermediate|vocab|chunk))(.*(hidden|embed|input|_in).*_(size|dim)|lru_width)", key
        )
    )


def _state_space(old: Config, new: Config, given: Mapping[str, Any]) -> Config:
    """A state-space layer's heads must add up to its inner width."""
    expand = first_of(new, ("expand", "mamba_expand"))
    if not expand:
        return {}
    inner = expand * first_of(new, WIDTHS)
    if "expand" in old and "mamba_num_heads" not in old:
        return {"head_dim": inner // new.get("num_heads", 1), "intermediate_size": inner}
    heads = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
    n_head = first_of(given, heads) or min(first_of(old, heads) or 4, 4)
    changes = dict.fromkeys(("mamba_d_head", "mamba_head_dim", "mamba_headdim"), inner // n_head)
    return changes | dict.fromkeys(heads, n_head) | {"mamba_d_ssm": inner}


def _experts(old: Config, new: Config, given: Mapping[str, Any]) -> Config:
    """Every token uses every expert, so that rounding cannot change the choice."""
    n_expert = first_of(new, ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")) or 0
    n_choices = n_expert + (new.get("zero_expert_num") or 0)
    return dict.fromkeys(_USED_EXPERTS, n_choices) if n_choices else {}


def _positions(old: Config, new: Config, given: Mapping[str, Any]) -> Config:
    limit = 8 * N_POSITIONS if ropes(new) else N_POSITIONS
    head_width = new.get("head_dim") or (first_of(new, WIDTHS) or 0) // (first_of(new, HEADS) or 1)
    for rope in () if "rope_parameters" in given else ropes(new):
        if 0 < (share := rope.get("partial_rotary_factor") or 1) < 1:
            rope["partial_rotary_factor"] = share = 0.25 if share <= 0.25 else 0.5
        n_pairs = int(head_width * share) // 2
        for key in rope.keys() & {"short_factor", "long_factor"}:
            rope[key] = [rope[key][i * len(rope[key]) // n_pairs] for i in range(n_pairs)]
        if sections := rope.get("mrope_section"):
            rope["mrope_section"] = [len(range(i, n_pairs, len(sections))) for i in range(len(sections))]
        if "original_max_position_embeddings" in rope.keys() & given.keys():
            rope["original_max_position_embeddings"] = given["original_max_position_embeddings"]
        if rope["rope_type"] == "dynamic":
            limit = ROPE_THRESHOLD
        elif rope.get("factor") and "original_max_position_embeddings" in rope:
            limit = int(rope["factor"] * rope["original_max_position_embeddings"])
    changes = dict.fromkeys((*POSITIONS, "n_ctx"), limit)
    shares = [rope["partial_rotary_factor"] for rope in ropes(new) if "partial_rotary_factor" in rope]
    return changes | {"partial_rotary_factor": shares[0]} if shares else changes
