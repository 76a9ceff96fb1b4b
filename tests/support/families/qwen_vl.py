"""Qwen's families with vision."""

from support.checkpoints import token_ids
from support.families.text import QWEN35, QWEN35_MOE, QWEN35_SPREADS
from support.recipes import CHAT_TOKENS, CLIP, QUESTION, SIZES, Recipe

_TOKENS = (*CHAT_TOKENS, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_KEYS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
_IDS = {key: token_ids(_TOKENS)[token] for key, token in zip(_KEYS, _TOKENS[3:], strict=True)}
_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text or '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_CAT, _PAGE = "docs/pictures/cat.png", "tests/reference/screenshot.png"  # 8 x 5 and 7 x 6 tokens
_QUESTIONS = (
    QUESTION,
    {"prompt": "What is it?", "images": [_CAT]},
    {"prompt": "Which is older?", "images": [_PAGE, _CAT]},
    {"prompt": "What happens?", "videos": [CLIP]},
    {"prompt": "Is it in these?", "images": [_CAT], "videos": [CLIP, CLIP], "fps": 1.6},
)

# Waves are slow at the usual bases, and a pair on the wrong axis would hardly show.
_ROPE = {"rope_theta": 20.0, "mrope_section": [3, 3, 2]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4}
_TOWER2 = _TOWER | {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2}
_TOWER3 = _TOWER | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
_TOWER25 = _TOWER3 | {"window_size": 24, "fullatt_block_indexes": [1]}  # 3 x 3 tokens
_TOWER3 |= {"num_position_embeddings": 25}
_ODD_TOWER = {"hidden_size": 24, "spatial_merge_size": 3, "patch_size": 3, "temporal_patch_size": 1}
_FLAT = SIZES | {"rope_theta": 20.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
_NEWER_NAMES = {r"^model\.": "model.language_model.", "^visual": "model.visual"}


def recipe(kind, tower, keys, **fields):
    patch, merge = tower["patch_size"], tower.get("spatial_merge_size", 2)
    cell = (patch * merge) ** 2
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 4 * cell, "longest_edge": 50 * cell},
        "patch_size": patch,
        "merge_size": merge,
        "temporal_patch_size": tower.get("temporal_patch_size", 2),
    }
    videos = {key: value for key, value in processor.items() if key != "image_processor_type"}
    # From Qwen3-VL on, the bounds are on all the frames together.
    most = 8 if kind.startswith("qwen2") else 80
    videos["size"] = {"shortest_edge": cell, "longest_edge": most * cell}
    # A patch's place weighs as much as its pixels, and a tied head does not just repeat a token.
    spreads = {"pos_embed": (0, 1), r"visual.*norm\.weight": (1, 0.2)}
    spreads["q_norm"] = 1.6, 0.2  # the norm undoes the gain that sharpens attention
    spreads["embed_tokens"] = 0, 0.15 if keys.get("tie_word_embeddings") else 0.6
    return Recipe(
        {"model_type": kind, "vision_config": tower, **_IDS, **keys},
        **{"questions": _QUESTIONS} | fields,
        spreads=spreads | (QWEN35_SPREADS if kind.startswith("qwen3_5") else {}),
        special_tokens=_TOKENS,
        template=_TEMPLATE,
        files={"preprocessor_config.json": processor, "video_preprocessor_config.json": videos},
    )


def _text(sizes, rope=(), **keys):
    rope = sizes.get("rope_parameters", {}) | _ROPE | dict(rope)
    return {"text_config": sizes | {"rope_parameters": rope} | keys}


RECIPES = {
    "qwen3_5": recipe("qwen3_5", _TOWER3, _text(QWEN35) | {"tie_word_embeddings": True}),
    "qwen3_5_moe": recipe(
        "qwen3_5_moe",
        _TOWER3 | _ODD_TOWER | {"rope_parameters": {"rope_theta": 30.0}},
        _text(QWEN35_MOE, {"mrope_section": [5, 2, 1]}),
        is_resaved=False,
    ),
    "qwen3_vl": recipe(
        "qwen3_vl",
        _TOWER3 | {"deepstack_visual_indexes": [1, 0]},
        _text(SIZES, head_dim=16, num_hidden_layers=3),
    ),
    "qwen3_vl_moe": recipe(
        "qwen3_vl_moe",
        _TOWER3 | {"deepstack_visual_indexes": [0, 1, 2]},
        {"text_config": SIZES | _EXPERTS | {"mlp_only_layers": [0]}},
        is_resaved=False,
    ),
    "qwen2_5_vl": recipe("qwen2_5_vl", _TOWER25, _text(SIZES), renamed=_NEWER_NAMES),
    "qwen2_5_vl-published": recipe(
        "qwen2_5_vl",
        _TOWER25 | _ODD_TOWER | {"window_size": 20},
        _FLAT | {"tie_word_embeddings": True},
        is_resaved=False,
    ),
    "qwen2_vl": recipe(
        "qwen2_vl",
        _TOWER2,
        _text(SIZES, use_sliding_window=True, sliding_window=40, max_window_layers=1),
    ),
    "qwen2_vl-published": recipe("qwen2_vl", _TOWER2, _FLAT, is_resaved=False),
}
