"""Values for the arguments of mlx-lm's models that have no default. They are shrunk like any config's."""

from typing import Any

from kvcheck.models.sizes import HEAD_WIDTH, N_EXPERT, N_POSITIONS, N_VOCAB, WINDOW

_BY_VALUE: tuple[tuple[Any, str], ...] = (
    (64, "hidden_size hidden_dim model_dim n_embd dim_model_base intermediate_size"),
    (32, "moe_intermediate_size moe_hidden_size ffn_hidden_size expert_ffn_hidden_size"),
    (HEAD_WIDTH, "head_dim kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim"),
    (HEAD_WIDTH // 2, "qk_rope_head_dim a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (4, "num_attention_heads num_heads n_head"),
    (2, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups"),
    (2, "num_hidden_layers num_layers n_layer num_transformer_layers layer_group_size cla_share_factor conv_window"),
    (0, "zero_expert_num"),
    (N_EXPERT, "num_experts num_local_experts n_routed_experts num_experts_per_tok moe_topk"),
    (1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group group_norm_size"),
    (1, "first_k_dense_replace decoder_sparse_step"),
    (1.0, "routed_scaling_factor scale_depth scale_emb output_multiplier"),
    (20.0, "final_logit_softcapping"),
    (1e-5, "rms_norm_eps layer_norm_eps norm_eps post_norm_eps"),
    (10000.0, "rope_theta"),
    (N_VOCAB, "vocab_size"),
    (N_POSITIONS, "max_position_embeddings block_size"),
    (WINDOW, "sliding_window"),
    (False, "tie_word_embeddings attention_bias use_mixed_mlp_moe"),
    (True, "norm_topk_prob use_qk_norm use_cla mla_scale_q_lora mla_scale_kv_lora"),
    ([], "mlp_only_layers"),
)
USUAL = {name: value for value, names in _BY_VALUE for name in names.split()}

_SLIDING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_LATENT = {name: USUAL[name] for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")}
_BLOCK = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}

OWN: dict[str, dict[str, Any]] = {
    "afm7": {"num_layers": 3, "num_kv_reuse_layers": 1},
    "baichuan_m1": {"sliding_window_layers": [0]},
    "deepseek_v41": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 2, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2],
    },
    "gear": {"num_hidden_layers": 3, "layer_types": ["conv_mixer", "sliding_attention", "full_attention"]},
    "hunyuan": {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1.0}},
    "kimi_k3": {
        **_LATENT,
        "linear_attn_config": {"kda_layers": [1], "num_heads": 4, "head_dim": HEAD_WIDTH, "short_conv_kernel_size": 4},
    },
    "mistral4": {"rope_parameters": {**_ROPE, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}},
    "muse_glimmer": _SLIDING,
    "muse_spark": {**_SLIDING, "rope_parameters": _ROPE, "layer_rope_theta": [10000.0, 0.0]},
    "nemotron-nas": {"block_configs": [_BLOCK, _BLOCK]},
    "openelm": {"num_query_heads": [4, 4], "num_kv_heads": [2, 2], "ffn_multipliers": [1, 1], "ffn_dim_divisor": 16},
    "phixtral": {"num_vocab": N_VOCAB, "model_dim": 64},
    "plamo": {"n_shared_head": 2},
    "plamo2": {"hidden_size_per_head": HEAD_WIDTH, "mamba_num_heads": 4},
    "spark2_5": {**_SLIDING, "rope_parameters": dict.fromkeys(("sliding_attention", "full_attention"), _ROPE)},
    "step3p5": _SLIDING,
}
"""By model type. These are not shrunk."""

NEVER_TINY = {"phi3small": "it overwrites the logits of ids up to 100,351, whatever the size of its vocabulary"}
