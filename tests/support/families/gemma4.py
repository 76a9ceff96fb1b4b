"""Gemma 4, in the shapes of E2B and of 26B-A4B."""

from support import checkpoints, media
from support.recipes import CHAT_TOKENS, CLIP, QUESTION, SIZES, Recipe

_TOKENS = media.TOKENS["gemma4"]
_SPECIAL = (*CHAT_TOKENS, *_TOKENS.values(), "<|video|>")
_IDS = checkpoints.token_ids(_SPECIAL)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT = SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "final_logit_softcapping": 6.0,
    "pad_token_id": 7,
}
_SMALL = _TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 2,  # which counts only where keys are values
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 12,
}
_EXPERTS = _TEXT | {
    "num_hidden_layers": 3,
    "layer_types": [_FULL, _SLIDING, _SLIDING],  # transformers makes the last one full
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
_VISION = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "patch_size": 4,
    "position_embedding_size": 64,
}
_AUDIO = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [16, 4],
    "output_proj_dims": 20,
}
_OTHER_AUDIO = {
    "attention_chunk_size": 4,
    "attention_context_left": 9,
    "attention_context_right": 3,
    "attention_logit_cap": 2.0,
    "conv_kernel_size": 3,
    "residual_weight": 0.8,
    "gradient_clipping": 2.0,
    "rms_norm_eps": 0.05,
    "use_clipped_linears": False,
}
_SPREADS = {
    "_min$": (-1.5, 0.2),
    "_max$": (1.8, 0.2),
    r"model\.norm": (0, 3),  # of either sign, or a tied head would only repeat the last token
    "embed_tokens": (0, 0.1),
    "q_norm": (0.5, 0.1),  # scores are not scaled
    "position_embedding_table|per_dim_scale": (0, 0.5),
    "router.proj": (0, 1),  # its input is divided by the root of the width
    "std_bias": (0, 4),  # the pooled patches are multiplied by it
}
_PICTURES = ["docs/pictures/cat.png", "docs/pictures/invoice.png"]
_SOUND = ["tests/reference/spanish.wav"]


def _with_media(text, vision, audio, questions, **fields):
    pictures = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    sound = {"feature_extractor_type": "Gemma4AudioFeatureExtractor", "feature_size": 16}
    sizes = {key: vision[key] for key in ("patch_size", "pooling_kernel_size")}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_processor": pictures | sizes,
        "feature_extractor": sound,
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 3}
        | sizes,
    }
    return Recipe(
        {
            "model_type": "gemma4",
            "text_config": text,
            "vision_config": vision,
            "audio_config": audio,
        }
        | {f"{kind}_token_id": _IDS[f"<|{kind}|>"] for kind in ("image", "audio", "video")},
        questions=tuple(QUESTION | question for question in questions),
        spreads=_SPREADS,
        special_tokens=_SPECIAL,
        template=media.parts_template("gemma4").replace("part.text", "part.text or '<|video|>'"),
        tokenizer_config={"extra_special_tokens": _TOKENS, **_TOKENS},
        files={"processor_config.json": processor},
        **fields,
    )


RECIPES = {
    "gemma4_text": Recipe(
        _SMALL
        | _EXPERTS
        | {"num_hidden_layers": 7, "layer_types": None, "num_kv_shared_layers": 1}
        | {"head_dim": 10, "global_head_dim": 28, "hidden_size_per_layer_input": 6}
        | {"attention_bias": True, "rms_norm_eps": 0.01, "tie_word_embeddings": False}
        | {
            "rope_parameters": {
                _SLIDING: {"rope_type": "default", "rope_theta": 30.0},
                _FULL: {"rope_type": "proportional", "rope_theta": 50.0}
                | {"partial_rotary_factor": 0.4, "factor": 2.0},
            }
        },
        spreads=_SPREADS,
    ),
    "gemma4": _with_media(
        _SMALL,
        _VISION | {"use_clipped_linears": True, "pooling_kernel_size": 3},
        _AUDIO,
        [{}, {"images": _PICTURES}, {"images": _PICTURES[:1], "videos": [CLIP], "audio": _SOUND}],
        is_resaved=False,
    ),
    "gemma4-experts": _with_media(
        _EXPERTS,
        _VISION
        | {"standardize": True, "pooling_kernel_size": 2, "num_key_value_heads": 1}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0}},
        _AUDIO | _OTHER_AUDIO,
        [{"images": _PICTURES}, {"videos": [CLIP], "audio": _SOUND}],
        is_resaved=False,
    ),
}
