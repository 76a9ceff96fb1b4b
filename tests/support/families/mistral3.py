"""Mistral 3 and Ministral 3. One picture is wide and one is tall."""

from support import checkpoints
from support.recipes import CHAT_TOKENS, QUESTION, SIZES, Recipe

_SPECIAL = (*CHAT_TOKENS, "[IMG]", "[IMG_BREAK]", "[IMG_END]")
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{% for part in turn.content %}"
    "{{ '[IMG]' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)
_PICTURES = ["docs/pictures/cat.png", "tests/reference/screenshot.png"]
_VISION = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 5,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "mscale": 1, "mscale_all_dim": 1}
_MINISTRAL = SIZES | {
    "model_type": "ministral3",
    "head_dim": 16,
    "rope_parameters": _YARN
    | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5},
}


def _with_pictures(config, merge, **fields):
    # Its own patch_size is not the one that counts.
    pixels = {"image_processor_type": "PixtralImageProcessor", "patch_size": 16}
    processor = {"processor_class": "PixtralProcessor", "patch_size": 5}
    token = checkpoints.token_ids(_SPECIAL)["[IMG]"]
    return Recipe(
        config
        | {"model_type": "mistral3", "image_token_index": token, "spatial_merge_size": merge},
        questions=tuple(QUESTION | {"images": _PICTURES[:count]} for count in range(3)),
        spreads={"model.norm": (0, 1)},  # of either sign, or a tied head would only repeat itself
        special_tokens=_SPECIAL,
        template=_TEMPLATE,
        files={
            "preprocessor_config.json": pixels | {"size": {"longest_edge": 58}},
            "processor_config.json": processor | {"spatial_merge_size": merge},
        },
        **fields,
    )


RECIPES = {
    "mistral3": _with_pictures(
        {"text_config": _MINISTRAL, "vision_config": _VISION | {"rope_theta": 20.0}}, merge=2
    ),
    "mistral3-published": _with_pictures(
        {
            "text_config": SIZES | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _VISION
            | {"hidden_size": 20, "hidden_act": "silu", "rope_theta": 50.0},
            "vision_feature_layer": -2,
            "multimodal_projector_bias": True,
            "projector_hidden_act": "silu",
            "tie_word_embeddings": False,
        },
        merge=3,
        is_resaved=False,
    ),
    "ministral3": Recipe(_MINISTRAL | {"sliding_window": 20, "head_dim": 12}),
    "ministral3-defaults": Recipe(
        SIZES | {"model_type": "ministral3", "max_position_embeddings": 262144}, is_resaved=False
    ),
}
