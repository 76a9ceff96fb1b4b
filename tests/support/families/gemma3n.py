"""Gemma 3n. The last 2 + 4 tokens are the hard ones of pictures and of sound, or their fillers."""

from support import checkpoints, media
from support.recipes import CHAT_TOKENS, QUESTION, SIZES, Recipe

_ROLES = ("boi_token", "boa_token", "eoi_token", "image_token", "eoa_token", "audio_token")
_TOKENS = {role: media.TOKENS["gemma3n"][role] for role in _ROLES}
_SPECIAL = (*CHAT_TOKENS, *_TOKENS.values())
_IDS = {f"{role}_id": checkpoints.token_ids(_SPECIAL)[text] for role, text in _TOKENS.items()}
_FIRST_HARD = _IDS["eoi_token_id"]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT = SIZES | {
    "model_type": "gemma3n_text",
    "vocab_size": _FIRST_HARD + 6,
    "vocab_size_per_layer_input": _FIRST_HARD,
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING],
    "num_kv_shared_layers": 2,
    "intermediate_size": [96, 64, 40, 96, 72],
    "activation_sparsity_pattern": [0.95, 0.4, 0.0, 0.0, 0.0],
    "head_dim": 24,
    "sliding_window": 12,
    "hidden_size_per_layer_input": 12,
    "laurel_rank": 6,
    "final_logit_softcapping": 6.0,
    "rope_theta": 500.0,
    "rope_local_base_freq": 30.0,
}
_SPREADS = {
    "embed_tokens": (0, 0.1),
    r"model\.norm": (0, 3),  # of either sign, or a tied head would only repeat the last token
    "modality_router": (0, 8),  # its input is divided by the width
    "_coefs": (0, 0.3),
    "q_norm": (0.4, 0.1),  # scores are not scaled
    "per_dim_scale": (0, 1),
    "layer_scale": (0.5, 0.2),
}
_NARROW = {"channel_multiplier": 0.03, "stem_size": 8, "msfa_output_resolution": 3}
_OTHER_VISION = {
    "architecture": "mobilenetv5_base",
    "hidden_size": 40,
    "model_args": _NARROW | {"num_features": 40, "msfa_indices": [2, 4], "stem_bias": False},
}
_AUDIO = {
    "input_feat_size": 20,
    "hidden_size": 36,
    "conf_num_attention_heads": 2,
    "conf_num_hidden_layers": 2,
    "sscp_conv_channel_size": [6, 4],
    "vocab_offset": _FIRST_HARD + 2,
    "vocab_size": 4,
}
_OTHER_AUDIO = {
    "conf_attention_chunk_size": 5,
    "conf_attention_context_left": 4,
    "conf_attention_context_right": 2,
    "conf_attention_logit_cap": 2.0,
    "conf_conv_kernel_size": 3,
    "conf_reduction_factor": 3,
    "conf_residual_weight": 0.8,
    "gradient_clipping": 2.0,
    "rms_norm_eps": 0.05,
    "sscp_conv_group_norm_eps": 0.3,
    "sscp_conv_kernel_size": [[4, 3], [3, 5]],
    "sscp_conv_stride_size": [[3, 2], [2, 1]],
}
_PICTURES = ["docs/pictures/cat.png", "docs/pictures/invoice.png"]
_SOUND = ["tests/reference/spanish.wav"]


def _with_media(size, sound_tokens, vision, audio, questions, **fields):
    config = {
        "model_type": "gemma3n",
        "text_config": _TEXT,
        "vision_config": vision | {"vocab_offset": _FIRST_HARD, "vocab_size": 2},
        "audio_config": _AUDIO | audio,
        "vision_soft_tokens_per_image": 9,
        "audio_soft_tokens_per_image": sound_tokens,
    }
    lengths = {"image_seq_length": 9, "audio_seq_length": sound_tokens}
    return Recipe(
        config | _IDS,
        questions=tuple(QUESTION | question for question in questions),
        spreads=_SPREADS,
        special_tokens=_SPECIAL,
        template=media.parts_template("gemma3n"),
        tokenizer_config={"extra_special_tokens": _TOKENS, **_TOKENS},
        files={
            # As published: one file for both.
            "preprocessor_config.json": {
                "image_processor_type": "SiglipImageProcessorFast",
                "size": dict(zip(("height", "width"), size, strict=True)),
                "resample": 2,
                "do_normalize": False,
                "feature_extractor_type": "Gemma3nAudioFeatureExtractor",
                "feature_size": _AUDIO["input_feat_size"],
            },
            "processor_config.json": {"processor_class": "Gemma3nProcessor", **lengths},
        },
        **fields,
    )


RECIPES = {
    "gemma3n_text": Recipe(
        _TEXT
        | {"altup_num_inputs": 3, "altup_active_idx": 1, "altup_correct_scale": False}
        | {"head_dim": 20, "attention_bias": True, "rms_norm_eps": 0.01}
        | {"vocab_size_per_layer_input": 200, "tie_word_embeddings": False},
        spreads=_SPREADS,
    ),
    "gemma3n_text-defaults": Recipe(
        SIZES
        | {"model_type": "gemma3n_text", "num_hidden_layers": 11, "num_kv_shared_layers": 3}
        | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "head_dim": 16}
        | {"sliding_window": 12, "intermediate_size": 256},
        is_resaved=False,
        spreads=_SPREADS,
    ),
    # Its last stages have 6 x 9 and 3 x 5 cells, so the grid is one of averages.
    "gemma3n": _with_media(
        (96, 144),
        20,
        {"model_args": _NARROW},
        {},
        [{}, {"images": _PICTURES}, {"images": _PICTURES[:1], "audio": _SOUND}],
    ),
    # Its grid is sampled bilinearly, and its sound needs no filler.
    "gemma3n-other-sizes": _with_media(
        (70, 100),
        14,
        _OTHER_VISION,
        _OTHER_AUDIO,
        [{"images": _PICTURES[:1]}, {"audio": _SOUND}],
        is_resaved=False,
    ),
}
