"""Language models."""

from support.recipes import SIZES, Recipe

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35 = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
QWEN35_MOE = (
    QWEN35 | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 48}
)
QWEN35_SPREADS = {"A_log": (-1.5, 0.5), "(layernorm|_norm|model.norm).weight": (0, 0.2)}
_LFM2 = SIZES | {"model_type": "lfm2", "num_hidden_layers": 3, "block_multiple_of": 32}

RECIPES = {
    "qwen3_5_text": Recipe(QWEN35 | {"tie_word_embeddings": True}, spreads=QWEN35_SPREADS),
    "qwen3_5_text-defaults": Recipe(
        QWEN35 | {"rope_parameters": {}, "head_dim": 26, "attention_bias": True},
        is_resaved=False,
        renamed={"^model.": "model.language_model."},
        spreads=QWEN35_SPREADS,
    ),
    "qwen3_5_moe_text": Recipe(QWEN35_MOE, spreads=QWEN35_SPREADS),
    "qwen3_moe": Recipe(SIZES | _EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}),
    "qwen3_moe-window": Recipe(
        SIZES
        | _EXPERTS
        | {"model_type": "qwen3_moe", "norm_topk_prob": True}
        | {"use_sliding_window": True, "sliding_window": 20},
        is_resaved=False,
    ),
    "qwen3-yarn": Recipe(SIZES | {"model_type": "qwen3", "head_dim": 20, "rope_scaling": _YARN}),
    "llama-yarn": Recipe(
        SIZES
        | {"model_type": "llama"}
        | {"rope_scaling": _YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0}},
        is_resaved=False,
    ),
    "mistral": Recipe(SIZES | {"model_type": "mistral", "sliding_window": 20}),
    "mistral-long": Recipe(
        SIZES | {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 262144}
    ),
    "lfm2": Recipe(_LFM2 | {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}),
    "lfm2-older-keys": Recipe(
        _LFM2
        | {"full_attn_idxs": [2], "block_ff_dim": 200, "tie_embedding": False, "norm_eps": 0.1},
        is_resaved=False,
    ),
}
