"""Writes media.json, from transformers' processors. It uses none of greenroom.

Run it with `make references`.
"""

import json
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from support import media  # noqa: E402
from support.checkpoints import write_llama  # noqa: E402

SIZES = [(40, 25), (17, 50), (451, 300), (3, 3), (1, 1), (600, 4), (4, 600)]
OTHER_QWEN = {"patch_size": 3, "merge_size": 3, "temporal_patch_size": 1, "resample": 2}
OTHER_GEMMA = {"patch_size": 5, "pooling_kernel_size": 2, "do_normalize": True}
LEVELS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.9, 0.8, 0.7]}
SMOLVLM = {
    "image_processor_type": "SmolVLMImageProcessor",
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 32},
}
BINS = {"feature_size": 3, "per_bin_mean": [1, 2, 3], "per_bin_stddev": [2, 1, 4]}
OTHER_SOUNDS = [
    {"preemphasis": 0.9, "fft_overdrive": True, "input_scale_factor": 3.0, **BINS},
    {"preemphasis": 0.9, "preemphasis_htk_flavor": False, "frame_length_ms": 25},
]


def config_of(family, section="image_processor", **changes):
    return media.PROCESSORS[family][section] | changes


def image_processor(config):
    """Without torchvision, which is not installed, these resize with Pillow."""
    return getattr(transformers, config["image_processor_type"] + "Pil").from_dict(deepcopy(config))


def audio_processor(config):
    return getattr(transformers, config["feature_extractor_type"]).from_dict(deepcopy(config))


def picture_case(config, size, options=None, theirs=None):
    """`theirs` changes the config in the way that greenroom's `options` should."""
    processor = image_processor(config | (theirs or {}))
    made = processor([Image.fromarray(media.picture(*size))], return_tensors="np")
    made = {name: array for name, array in made.items() if not name.startswith("num_")}
    if "pixel_attention_mask" in made:  # the tiles of a batch of one picture
        made = {name: array[0] for name, array in made.items()}
    tensors = {name: media.sketch(array) for name, array in made.items()}
    return {"config": config, "size": size, "options": options or {}, "tensors": tensors}


def pictures():
    qwen, gemma = config_of("qwen"), config_of("gemma4")
    for size in SIZES:
        yield picture_case(qwen, size)
        yield picture_case(gemma, size)
    yield picture_case(gemma, (4000, 2))
    for config in (
        qwen | OTHER_QWEN | LEVELS,
        qwen | {"min_pixels": 3000, "max_pixels": 9000, "do_rescale": False},
        gemma | OTHER_GEMMA | LEVELS,
        config_of("gemma3"),
        config_of("gemma3n"),
        SMOLVLM,
    ):
        yield picture_case(config, (75, 41))
    yield picture_case(qwen, (451, 300), {"max_pixels": 5000}, {"max_pixels": 5000})
    yield picture_case(qwen, (451, 300), {"detail": "low"}, {"max_pixels": 256 * 8 * 8})
    yield picture_case(gemma, (451, 300), {"max_pixels": 70 * 144}, {"max_soft_tokens": 70})
    yield picture_case(gemma, (451, 300), {"detail": "low"}, {"max_soft_tokens": 70})


def sounds():
    gemma4, gemma3n = (config_of(family, "feature_extractor") for family in ("gemma4", "gemma3n"))
    cases = [(gemma4, samples) for samples in (161, 800, 801, 1600, 12_345, 480_000)]
    cases += [(gemma4 | changes, 5000) for changes in OTHER_SOUNDS]
    for config, samples in [*cases, *((gemma3n, samples) for samples in (5000, 513, 480_000))]:
        made = audio_processor(config)([media.sound(samples)], return_tensors="np")
        tensors = {name: media.sketch(array) for name, array in made.items()}
        yield {"config": config, "samples": samples, "tensors": tensors}


def tokenizer_of(family, template):
    with tempfile.TemporaryDirectory() as name:
        media.furnish(folder := write_llama(Path(name)), family, template)
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def whole_processor(family, name):
    class WithoutVideo(getattr(transformers, name)):
        """A video processor would need torchvision."""

        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = tokenizer_of(family, media.parts_template(family))
    settings = dict(media.PROCESSORS[family])
    settings["image_processor"] = image_processor(settings["image_processor"])
    if "feature_extractor" in settings:
        settings["feature_extractor"] = audio_processor(settings["feature_extractor"])
    if family in ("gemma4", "qwen"):
        settings["video_processor"] = None
    return WithoutVideo(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings)


def qwen_positions(inputs):
    config = transformers.Qwen3_5Config(vision_config={"spatial_merge_size": 2})
    with torch.device("meta"):
        model = transformers.Qwen3_5Model(config)
    ids, grids = (torch.tensor(np.array(inputs[n])) for n in ("input_ids", "image_grid_thw"))
    positions, _ = model.get_rope_index(ids, (ids == media.IMAGE).int(), grids)
    return positions[:, 0].tolist()


def prompts():
    names = {"gemma3": "Gemma3", "gemma3n": "Gemma3n", "gemma4": "Gemma4", "qwen": "Qwen3VL"}
    for family, name in names.items():
        processor, chat = whole_processor(family, f"{name}Processor"), media.chat(family)
        parts = [part for message in chat for part in message["content"]]
        given = {"images": [[Image.fromarray(part["image"]) for part in parts if "image" in part]]}
        if audio := [part["audio"] for part in parts if "audio" in part]:
            given["audio"] = audio
        inputs = processor(text=[processor.apply_chat_template(chat)], **given)
        case = {"family": family, "input_ids": np.array(inputs["input_ids"])[0].tolist()}
        yield case | ({"positions": qwen_positions(inputs)} if family == "qwen" else {})


def histories():
    for template in (media.TOOL_TEMPLATE, media.STRING_TEMPLATE):
        text = tokenizer_of("qwen", template).apply_chat_template(
            media.TOOL_HISTORY, tools=media.TOOLS, tokenize=False, add_generation_prompt=True
        )
        yield {"template": template, "text": text}


if __name__ == "__main__":
    sections = [f'"source": "transformers {transformers.__version__}, Pillow image processing"']
    for make in (pictures, sounds, prompts, histories):
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in make())
        sections.append(f'"{make.__name__}": [\n{lines}\n]')
    (HERE / "media.json").write_text("{" + ",\n".join(sections) + "}\n", encoding="utf-8")
