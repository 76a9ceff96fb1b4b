"""Phi-3, as the configs of its generations spell it."""

from support.recipes import QUESTION, SIZES, Recipe

SWITCH = 84

_PHI3 = SIZES | {"model_type": "phi3", "pad_token_id": None, "eos_token_id": None}
_FACTORS = {"short_factor": [1, 1.1, 1.3, 1.6, 2, 2.5], "long_factor": [1.2, 2, 3, 5, 8, 13]}
# The first answer stays short, the second crosses the switch, and the last prompt is past it.
# They begin alike, so each meets the others' pages in the cache.
_AROUND_THE_SWITCH = tuple(
    {"prompt": prompt}
    for prompt in (QUESTION["prompt"][:55], QUESTION["prompt"], QUESTION["prompt"] + " Count them.")
)

RECIPES = {
    "phi3": Recipe(_PHI3 | {"sliding_window": 20}),
    "phi3-longrope": Recipe(
        _PHI3
        | {"original_max_position_embeddings": SWITCH, "partial_rotary_factor": 0.75}
        | {"rope_scaling": {"type": "longrope", **_FACTORS}, "tie_word_embeddings": True},
        _AROUND_THE_SWITCH,
    ),
    "phi3-su": Recipe(
        _PHI3
        | {"original_max_position_embeddings": SWITCH, "hidden_size": 48, "sliding_window": 40}
        | {"rope_scaling": {"type": "su", "attention_factor": 1.0, **_FACTORS}},
        _AROUND_THE_SWITCH,
        is_resaved=False,
    ),
}
