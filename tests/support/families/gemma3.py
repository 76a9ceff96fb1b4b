"""Gemma 3. A picture's 25 tokens are more than a window, and more than the test's chunk."""

from support import checkpoints, media
from support.recipes import CHAT_TOKENS, QUESTION, SIZES, Recipe

_TEXT = SIZES | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 24,
    "query_pre_attn_scalar": 12,
    "sliding_window": 12,
}
_OLDER_KEYS = {
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 30.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_CAPS = {"final_logit_softcapping": 4.0, "attn_logit_softcapping": 2.0}
_VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 36,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 40,
    "patch_size": 4,
    "vision_use_head": False,
}
_TOKENS = {name: media.TOKENS["gemma3"][name] for name in ("image_token", "boi_token", "eoi_token")}
_SPECIAL = (*CHAT_TOKENS, *_TOKENS.values())
_SPREADS = {
    "embed_tokens": (0, 0.1),
    "model.norm": (-1, 3),  # of either sign, or a tied head would only repeat the last token
    "(model.layers|emb_).*norm.weight": (0, 0.2),
}
_PICTURES = ["docs/pictures/cat.png", "docs/pictures/invoice.png"]


def _with_pictures(text, **fields):
    config = {"model_type": "gemma3", "text_config": text, "vision_config": _VISION}
    image_token = checkpoints.token_ids(_SPECIAL)[_TOKENS["image_token"]]
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}}
    return Recipe(
        config | {"mm_tokens_per_image": 25, "image_token_index": image_token},
        questions=tuple(QUESTION | {"images": _PICTURES[:count]} for count in range(3)),
        spreads=_SPREADS,
        special_tokens=_SPECIAL,
        template=media.parts_template("gemma3"),
        tokenizer_config={"extra_special_tokens": _TOKENS, **_TOKENS},
        files={
            "preprocessor_config.json": pixels,
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 25},
        },
        **fields,
    )


RECIPES = {
    "gemma3_text": Recipe(
        _TEXT | _OLDER_KEYS | _CAPS | {"attention_bias": True, "head_dim": 20}, spreads=_SPREADS
    ),
    "gemma3_text-defaults": Recipe(
        SIZES | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 12},
        is_resaved=False,
        spreads=_SPREADS,
    ),
    "gemma3": _with_pictures(_TEXT | _OLDER_KEYS | _CAPS),
    "gemma3-published": _with_pictures(
        _TEXT | _OLDER_KEYS,
        is_resaved=False,
        renamed={r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    ),
}
