"""Writes video.json, from transformers' video processors. It uses none of greenroom.

Run it with `make references`.
"""

import json
import re
import sys
from copy import deepcopy
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import SizeDict
from transformers.models.gemma4 import video_processing_gemma4
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata, load_video

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parent)

from support import media  # noqa: E402

SMALL = {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 3000}}
SMOL = {"size": {"longest_edge": 20}, "max_image_size": {"longest_edge": 8}}
CONFIGS = {
    "SmolVLM": [
        SMOL | {"video_sampling": {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 8}}},
        SMOL | {"fps": 2, "num_frames": 130},
    ],
    "Qwen2VL": [
        SMALL,
        SMALL | {"do_sample_frames": True, "fps": 2, "max_frames": 21, "max_pixels": 300},
        SMALL | {"do_sample_frames": True, "num_frames": 5, "min_pixels": 900},
        SMALL | {"cap_pixels_per_frame": True, "max_video_tokens": 99},
    ],
    "Qwen2_5_VL": [SMALL],
    "Qwen3VL": [
        SMALL,
        SMALL | {"fps": 1, "max_frames": 9, "temporal_patch_size": 3, "max_pixels": 99},
        SMALL | {"cap_pixels_per_frame": True, "max_video_tokens": 9},
        SMALL | {"do_sample_frames": False, "size": {"shortest_edge": 9000, "longest_edge": 10**8}},
    ],
}
# Frames, their rate and size, and the `fps` that is asked for.
REELS = [(7, "2", (30, 17), None), (76, "30000/1001", (3, 11), 3), (400, "6", (9, 40), 0.3)]
LONG = (7500, "2", (8, 8), None)
TOKENS_A_SECOND, TILE_TOKENS = 3, 4


def with_pillow(_, image, size, resample, **__):
    """As for pictures, the reference resizes with Pillow. torchvision rounds a little otherwise."""
    frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(f).resize((size.width, size.height), resample) for f in frames]
    return torch.tensor(np.stack(resized)).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3])


def resize_with_pillow():
    """Gemma 4's processor goes past the base class, to torchvision."""

    def resize(video, size, interpolation, **_):
        return with_pillow(None, video, SizeDict(*size), interpolation)

    BaseVideoProcessor.resize = with_pillow
    video_processing_gemma4.tvF = SimpleNamespace(resize=resize)


def video_inputs(processor, paths, fps):
    """A whole processor's keywords, which sample as its `apply_chat_template` would."""
    if not paths:
        return {}
    frames, metadata = zip(*(load_video(str(path), backend="pyav") for path in paths), strict=True)
    asked = {"fps": fps} if fps else {}
    if fps or isinstance(processor, transformers.SmolVLMProcessor):
        asked["do_sample_frames"] = True
    return {"videos": list(frames), "video_metadata": list(metadata), **asked}


def whole_processor(family, config):
    """Without a tokenizer, which writing out a video does not need."""
    kind = getattr(transformers, f"{family}Processor")
    processor = object.__new__(kind)
    videos = getattr(transformers, f"{family.replace('2_5_', '2')}VideoProcessor")
    vars(processor).update(
        video_processor=videos.from_dict(deepcopy(config)),
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
        image_token="<image>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
        image_seq_len=TILE_TOKENS,
    )
    return processor


def case(family, config, count, rate, size, fps):
    processor, exact = whole_processor(family, config), Fraction(rate)
    metadata = VideoMetadata(count, float(exact), duration=float(count / exact))
    metadata.frames_indices = list(range(count))  # unless it samples
    asked = {"fps": fps, "num_frames": None, "do_sample_frames": True} if fps else {}
    if family == "SmolVLM":  # as its chat template asks
        asked = {"do_sample_frames": True} | ({"fps": fps} if fps else {})
    elif fps:
        processor.video_processor.num_frames = None
    inputs = processor.video_processor(
        [media.frames(count, *size)],
        video_metadata=[metadata],
        return_metadata=True,
        return_tensors="pt",
        **asked,
    )
    [metadata] = inputs["video_metadata"]
    frames = [int(index) for index in metadata.frames_indices]
    text = processor.replace_video_token(inputs, 0)
    pixels = inputs["pixel_values"][0] if family == "SmolVLM" else inputs["pixel_values_videos"]
    found = {
        "frames": frames,
        "text": media.digest(
            re.sub(r"^<\|video_pad.*", r"<|vision_start|>\g<0><|vision_end|>", text)
        ),
        "pixels": media.sketch(pixels.numpy()),
    }
    found["times"] = [0]
    if family.startswith("Qwen2"):
        seconds = processor.video_processor.temporal_patch_size / metadata.sampled_fps
        step = TOKENS_A_SECOND * torch.tensor(seconds) if family == "Qwen2_5_VL" else 1
        grid = torch.tensor([inputs["video_grid_thw"][0, 0], 1, 1])
        place = getattr(transformers, f"{family}Model").get_vision_position_ids
        found["times"] = place(None, 0, grid, 1, 1, step)[0].tolist()
    config = config | {
        "processor_class": f"{family}Processor",
        "image_seq_len": TILE_TOKENS,
        "vision_config": {"tokens_per_second": TOKENS_A_SECOND},
    }
    return {"config": config, "count": count, "rate": rate, "size": size, "fps": fps} | found


if __name__ == "__main__":
    resize_with_pillow()
    kinds = [(family, config) for family, configs in CONFIGS.items() for config in configs]
    cases = [case(*kind, *reel) for kind in kinds for reel in REELS] + [case(*kinds[1], *LONG)]
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in cases)
    source = f'"source": "transformers {transformers.__version__}, resizing with Pillow"'
    (HERE / "video.json").write_text(f'{{{source},\n"cases": [\n{lines}\n]}}\n', encoding="utf-8")
