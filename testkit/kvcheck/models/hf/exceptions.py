"""The model types that the rules on key names do not cover."""

from typing import Any

_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
_QWEN4 = {f"indexer_{name}": value for name, value in _INDEXER.items()}

STARTS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8, "kv_n_heads": 8}},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"]},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "reformer": {"attn_layers": ["local", "local"]},
    "starcoder2": {"sliding_window": 4096},
    "xmod": {"default_language": "en_XX"},
}
"""What a type's default config lacks or switches off. A user's own config needs none of it."""

_ROBERTA = "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"

FIXES: dict[str, dict[str, Any]] = {
    # These give a padding token no position, but count it once it is in the cache. So no token is one.
    **{name: {"pad_token_id": -1} for name in _ROBERTA.split()},
    "dory": {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 1),
    },
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1, "num_hidden_layers": 4, "L_bp_cycles": [1]},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 3},
    "kolibri1_1": {"index_topk": 2048},  # its indexer can have only a few heads, whose scores would tie
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]},  # its attention must be shared
    "zaya": {"num_experts_per_tok": 1},
}
"""Values that the rules get wrong."""

TEXT_ONLY = ("gemma3n",)
"""Their other towers need a further package, so only the language model is built."""

UNFIT = {
    **dict.fromkeys(("cpmant", "prophetnet", "xlm", "xlnet"), "it is not causal: later tokens change earlier logits"),
}
"""Types whose cache is not meant to agree with a forward pass over the whole sequence, with the reason."""
