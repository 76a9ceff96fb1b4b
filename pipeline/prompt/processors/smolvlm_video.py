"""SmolVLM2: each frame is one tile, and words tell the video's length and the frames' times."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Literal

import numpy as np
from pydantic import AliasChoices, AliasPath, Field

from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.media.video.source import Reel, Video
from greenroom.pipeline.prompt.processors.base import Layout, Markup, Positive, Resolution
from greenroom.pipeline.prompt.processors.idefics3 import Idefics3Tiling
from greenroom.pipeline.prompt.processors.video import FrameCount, VideoProcessor
from greenroom.pipeline.prompt.text.tokenizer import untypable

_ONE_TILE = Resolution(detail="low")
_UNITS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_UNITS += " sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def _sampling(inner: str, outer: str) -> AliasChoices:
    return AliasChoices(AliasPath("video_sampling", inner), outer)


class SmolVlmVideo(VideoProcessor):
    markup = Markup(untypable("video"), Idefics3Tiling.markup.placeholder)

    video_processor_type: Literal["SmolVLMVideoProcessor"] = "SmolVLMVideoProcessor"
    still: Idefics3Tiling
    fps: Positive = Field(default=1, validation_alias=_sampling("fps", "fps"))
    max_frames: FrameCount = Field(
        default=64, validation_alias=_sampling("max_frames", "num_frames")
    )

    def layout(self, reel: Reel, resolution: Resolution) -> Layout:
        frames = self._frames(reel, resolution)
        tile, length = self.still.layout(reel.size, _ONE_TILE).text, timedelta(0, int(reel.seconds))
        series = f"series of {_in_words(len(frames))} frames from a {length} [H:MM:SS] video"
        tiles = "".join(f"\nFrame from {reel.clock_at(frame)}:{tile}" for frame in frames)
        text = f"You are provided the following {series}.\n{tiles}\n\n"
        return Layout(text, parts=len(frames), excerpt=tuple(frames))

    def prepare(self, video: Video, resolution: Resolution) -> Iterator[Tensors]:
        for frame in video.frames(self._frames(video.reel, resolution)):
            yield from self.still.feeds(frame, _ONE_TILE)

    def _frames(self, reel: Reel, resolution: Resolution) -> list[int]:
        fps, first, last = resolution.fps or self.fps, 0, reel.count - 1
        most = min(self.max_frames, resolution.video_pixels // self.still.tile**2)
        # A long video loses a second at each end. That `fps` multiplies here is transformers' way.
        if reel.seconds - 2 > self.max_frames * fps:
            rate = float(reel.rate)
            if (start := int(rate)) < (end := min(last, int(reel.count - rate))):
                first, last = start, end
        count = max(1, min(round(fps * reel.seconds), most))
        return sorted({*np.linspace(first, last, count).astype(int).tolist()})


def _in_words(number: int) -> str:
    """In British English, up to a million."""
    for size, word in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            head, rest = f"{_in_words(number // size)} {word}", number % size
            return f"{head}{' and' if rest < 100 else ','} {_in_words(rest)}" if rest else head
    if number < 20:
        return _UNITS.split()[number - 1]
    tens, rest = _TENS.split()[number // 10 - 2], number % 10
    return f"{tens}-{_in_words(rest)}" if rest else tens
