"""Gemma 4's videos: evenly spread frames, each a small picture that follows its time."""

from collections.abc import Iterator
from typing import Literal, Self

from greenroom.pipeline.package.spec import Component, Tensors
from greenroom.pipeline.prompt.media.video.source import Reel, Video
from greenroom.pipeline.prompt.processors.base import Layout, Markup, Resolution, TokenCount
from greenroom.pipeline.prompt.processors.gemma import Gemma4Patches
from greenroom.pipeline.prompt.processors.video import FrameCount, VideoProcessor

_PICTURE = Gemma4Patches.markup
_MOST_FRAMES = 768


class _Frames(Gemma4Patches):
    max_soft_tokens: TokenCount = 70
    do_normalize: bool = True


class Gemma4Video(VideoProcessor):
    markup = Markup("<|video|>", "<|video|>", _PICTURE.opening, _PICTURE.closing)

    video_processor_type: Literal["Gemma4VideoProcessor"] = "Gemma4VideoProcessor"
    still: _Frames
    do_sample_frames: bool = True
    num_frames: FrameCount = 32

    def suited_to(self, encoder: Component) -> Self:
        return self.model_copy(update={"still": self.still.suited_to(encoder)})

    def layout(self, reel: Reel, resolution: Resolution) -> Layout:
        frames = self._frames(reel, resolution)
        columns, rows = self.still.tokens(reel.size, resolution)
        picture = self.markup.spell(columns * rows)
        text = " ".join(f"{reel.clock_at(frame)} {picture}" for frame in frames)
        return Layout(text, len(frames), (len(frames), rows, columns), excerpt=tuple(frames))

    def prepare(self, video: Video, resolution: Resolution) -> Iterator[Tensors]:
        for frame in video.frames(self._frames(video.reel, resolution)):
            yield from self.still.feeds(frame, resolution)

    def _frames(self, reel: Reel, resolution: Resolution) -> list[int]:
        wanted = self.num_frames if self.do_sample_frames else _MOST_FRAMES
        if resolution.fps:
            wanted = min(int(reel.count / float(reel.rate) * resolution.fps), _MOST_FRAMES)
        columns, rows = self.still.tokens(reel.size, resolution)
        fitting = resolution.video_pixels // (columns * rows * self.still.cell**2)
        return reel.evenly_spread(max(1, min(wanted, reel.count, fitting)))
