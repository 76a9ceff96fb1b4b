"""Each family's frames, words, pixels and times, against transformers' in reference/video.json."""

import json
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from greenroom import ModelError
from greenroom.pipeline.prompt.media.video.source import Reel
from greenroom.pipeline.prompt.processors import choice
from greenroom.pipeline.prompt.processors.base import Resolution
from support import media

CASES = json.loads((Path(__file__).parents[2] / "reference" / "video.json").read_text())["cases"]


def processor_of(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return choice.video_processor(folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["config"]["processor_class"])
def test_a_video_becomes_what_transformers_makes_of_it(tmp_path, case):
    processor = processor_of(tmp_path, video_preprocessor_config=case["config"])
    reel = Reel(case["count"], Fraction(case["rate"]), tuple(case["size"]))
    frames, resolution = media.frames(reel.count, *reel.size), Resolution(fps=case["fps"])
    video = SimpleNamespace(reel=reel, frames=lambda ns: (Image.fromarray(frames[n]) for n in ns))

    layout, feeds = processor.layout(reel, resolution), list(processor.prepare(video, resolution))
    assert list(layout.excerpt) == case["frames"]
    assert media.digest(layout.text) == case["text"]
    assert list(layout.times) == case["times"]
    pixels = media.sketch(np.concatenate([feed["pixel_values"] for feed in feeds]))
    assert (len(feeds), pixels["shape"]) == (layout.parts, case["pixels"]["shape"])
    assert pixels["sums"] == pytest.approx(case["pixels"]["sums"], abs=1e-5)


def test_the_newest_config_wins_and_the_model_names_the_family_if_none_does(tmp_path):
    model = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}}
    oldest = processor_of(tmp_path, config=model, preprocessor_config={"patch_size": 3})
    own = processor_of(tmp_path, video_preprocessor_config={"patch_size": 5})
    nested = processor_of(tmp_path, processor_config={"video_processor": {"patch_size": 7}})
    assert [each.still.patch_size for each in (oldest, own, nested)] == [3, 5, 7]
    assert nested.tokens_per_second == 2


@pytest.mark.parametrize("field", [{"video_processor_type": "Other"}, {"do_resize": False}])
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, field):
    config = {"processor_class": "Qwen3VLProcessor"} | field
    with pytest.raises(ModelError, match=next(iter(field))):
        processor_of(tmp_path, video_preprocessor_config=config)


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen2VL", "Qwen3VL"])
def test_one_frame_is_a_video_and_a_days_frames_are_bounded(tmp_path, family):
    config = {"processor_class": f"{family}Processor"}
    processor = processor_of(tmp_path, video_preprocessor_config=config)
    assert processor.layout(Reel(1, Fraction(25), (640, 2)), Resolution(fps=1)).excerpt == (0,)
    day = processor.layout(Reel(2_000_000, Fraction(25), (7680, 4320)), Resolution())
    assert len(day.excerpt) == (64 if family == "SmolVLM" else 768)
    assert day.excerpt[-1] > 1_990_000
