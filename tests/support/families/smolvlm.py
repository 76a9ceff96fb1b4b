"""SmolVLM2, with pictures and videos."""

from support.checkpoints import IDEFICS3_TEMPLATE, SPECIAL_TOKENS, TOKEN_IDS, VISION
from support.recipes import CLIP, SIZES, Recipe

_FRAMES = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 32}}

RECIPES = {
    "smolvlm": Recipe(
        {
            "model_type": "smolvlm",
            "image_token_id": TOKEN_IDS["<image>"],
            "text_config": SIZES | {"model_type": "llama", "max_position_embeddings": 1024},
            "vision_config": VISION,
        },
        questions=(
            {"prompt": "What is it?", "images": ["docs/pictures/cat.png"]},
            {"prompt": "What happens?", "videos": [CLIP]},
            {"prompt": "And in these?", "videos": [CLIP, CLIP], "fps": 0.5},
        ),
        special_tokens=SPECIAL_TOKENS,
        # transformers has its own for videos, which writes the same.
        template=IDEFICS3_TEMPLATE,
        files={
            "processor_config.json": {"image_seq_len": 4},
            "preprocessor_config.json": {
                "image_processor_type": "SmolVLMImageProcessor",
                "size": {"longest_edge": 64},
                "max_image_size": {"longest_edge": 32},
                "video_sampling": _FRAMES,
            },
        },
    )
}
