"""Where transformers would fail, or has no such setting. The recipes compare the rest with it."""

from fractions import Fraction

import pytest

from greenroom.pipeline.prompt.media.video.source import Reel
from greenroom.pipeline.prompt.processors.base import Resolution
from greenroom.pipeline.prompt.processors.gemma_video import Gemma4Video

FRAME_PIXELS = 64 * 48**2  # of a square one, within 70 tokens


@pytest.mark.parametrize(
    ("count", "asked", "frames", "tokens"),
    [
        (3, {}, (0, 1, 2), 64),
        (200, {"fps": 0.02}, (0, 100), 64),
        (200, {"fps": 0.001}, (0,), 64),
        (200, {"video_pixels": 4 * FRAME_PIXELS}, (0, 50, 100, 150), 64),
        (2, {"max_pixels": 10 * 48**2}, (0, 1), 9),
    ],
)
def test_frames_and_their_tokens(count, asked, frames, tokens):
    reel = Reel(count, Fraction(2), (500, 500))
    layout = Gemma4Video.model_validate({}).layout(reel, Resolution(**asked))
    assert layout.excerpt == frames
    assert layout.text.count("<|video|>") == tokens * len(frames)


def test_times_go_on_past_a_minute():
    layout = Gemma4Video.model_validate({"num_frames": 2}).layout(
        Reel(301, Fraction(2), (500, 500)), Resolution(max_pixels=1)
    )
    assert layout.text == "00:00 <|image><|video|><image|> 01:15 <|image><|video|><image|>"
