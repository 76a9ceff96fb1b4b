"""Qwen-VL's videos. Frames pair up into slices, and each slice is encoded as a picture would be.

The generations differ in how they choose frames, and in how they tell the time: Qwen2-VL counts
slices along the positions' first axis, Qwen2.5-VL counts seconds there, and Qwen3-VL writes them.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Literal

import numpy as np
from pydantic import AliasPath, Field

from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.media.video.source import Reel, Video
from greenroom.pipeline.prompt.processors.base import (
    Layout,
    Markup,
    PatchSide,
    Positive,
    Resolution,
    Size,
)
from greenroom.pipeline.prompt.processors.qwen import Area, QwenPatches, bound
from greenroom.pipeline.prompt.processors.video import FrameCount, VideoProcessor

_START, _PAD, _END = QwenPatches.markup.opening, "<|video_pad|>", QwenPatches.markup.closing
_FEWEST_TOKENS = 64  # a slice shrinks to this many; after that there are fewer slices


class _Qwen2Frames(QwenPatches):
    min_pixels: Area = bound("min_pixels", "shortest_edge", 128 * 28**2)
    max_pixels: Area = bound("max_pixels", "longest_edge", 768 * 28**2)


class _Qwen3Frames(QwenPatches):
    """Its bounds are on all of a video's frames together."""

    min_pixels: Area = Field(128 * 32**2, validation_alias=AliasPath("size", "shortest_edge"))
    max_pixels: int = Field(768 * 32**2, ge=1, validation_alias=AliasPath("size", "longest_edge"))
    patch_size: PatchSide = 16
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: Positive | tuple[Positive, Positive, Positive] = 0.5


class _QwenVideo(VideoProcessor):
    markup = Markup(_START + _PAD + _END, _PAD, _START, _END)

    still: QwenPatches
    do_sample_frames: bool
    fps: Positive | None = None
    num_frames: FrameCount | None = None
    min_frames: FrameCount = 4
    max_frames: FrameCount = 768
    cap_pixels_per_frame: bool = False

    def layout(self, reel: Reel, resolution: Resolution) -> Layout:
        frames, (columns, rows) = self._plan(reel, resolution)
        text, times = self._told(reel, frames, columns * rows)
        slices = self._slices(len(frames))
        grid = self.still.grid(columns, rows, slices)
        return Layout(text, slices, grid, times, excerpt=tuple(frames))

    def prepare(self, video: Video, resolution: Resolution) -> Iterator[Tensors]:
        numbers, cells = self._plan(video.reel, resolution)
        frames = video.frames(numbers)
        while one_slice := list(islice(frames, self._depth)):
            yield self.still.patches(one_slice, cells)

    @property
    def _depth(self) -> int:
        return self.still.temporal_patch_size

    def _slices(self, frames: int) -> int:
        return ceil_div(frames, self._depth)

    def _plan(self, reel: Reel, resolution: Resolution) -> tuple[list[int], Size]:
        """The frames, and the tokens of a slice, across and down."""
        count = own_count = max(1, min(self._wanted(reel, resolution.fps), reel.count))
        cells = self._cells(reel.size, count, resolution)
        cell_area = self.still.cell**2
        budget = max(1, resolution.video_pixels // cell_area)
        if self._slices(count) * math.prod(cells) > budget:
            each = min(math.prod(cells), budget, max(_FEWEST_TOKENS, budget // self._slices(count)))
            if each < math.prod(cells):
                cells = self._cells(reel.size, count, Resolution(max_pixels=each * cell_area))
            count = min(own_count, max(1, budget // math.prod(cells)) * self._depth)
        return self._spread(reel, count), cells

    def _wanted(self, reel: Reel, fps: float | None) -> int:
        """Where neither the request nor the config says how many, transformers takes them all."""
        if self.do_sample_frames and not fps:
            if self.num_frames:
                return self._in_number(self.num_frames)
            fps = self.fps
        if not fps:
            return min(reel.count, self.max_frames)
        return self._at_rate(max(reel.count / float(reel.rate) * fps, self.min_frames), reel.count)

    def _in_number(self, stated: int) -> int:
        return stated

    def _at_rate(self, wanted: float, total: int) -> int:
        return int(min(wanted, self.max_frames, total))

    @abstractmethod
    def _spread(self, reel: Reel, count: int) -> list[int]: ...

    @abstractmethod
    def _cells(self, size: Size, count: int, resolution: Resolution) -> Size: ...

    @abstractmethod
    def _told(self, reel: Reel, frames: list[int], tokens: int) -> tuple[str, tuple[int, ...]]:
        """The layout's text and times, given the tokens of a slice."""


class Qwen2Video(_QwenVideo):
    video_processor_type: Literal["Qwen2VLVideoProcessor"] = "Qwen2VLVideoProcessor"
    still: _Qwen2Frames
    do_sample_frames: bool = False
    max_video_tokens: Annotated[int, Field(ge=1)] = 128_000

    def _in_number(self, stated: int) -> int:
        return round(stated / self._depth) * self._depth

    def _at_rate(self, wanted: float, total: int) -> int:
        return super()._at_rate(wanted, total) // self._depth * self._depth

    def _spread(self, reel: Reel, count: int) -> list[int]:
        return reel.evenly_spread(count)

    def _cells(self, size: Size, count: int, resolution: Resolution) -> Size:
        still = self.still
        if self.cap_pixels_per_frame:
            share = int(self.max_video_tokens * still.cell**2 * 0.9) * self._depth // count
            most = max(min(still.max_pixels, share), int(still.min_pixels * 1.05))
            still = still.model_copy(update={"max_pixels": most})
        return still.tokens(size, resolution)

    def _told(self, reel: Reel, frames: list[int], tokens: int) -> tuple[str, tuple[int, ...]]:
        slices = self._slices(len(frames))
        times = np.arange(slices, dtype=np.float32) * self._time_step(reel, len(frames))
        return self.markup.spell(slices * tokens), tuple(times.astype(int).tolist())

    def _time_step(self, reel: Reel, count: int) -> np.float32:
        return np.float32(1)


class Qwen25Video(Qwen2Video):
    tokens_per_second: Annotated[float, Field(gt=0, le=1000)] = Field(
        default=4, validation_alias=AliasPath("vision_config", "tokens_per_second")
    )

    def _time_step(self, reel: Reel, count: int) -> np.float32:
        """In float32, as transformers has it: the times are then cut off at whole numbers."""
        seconds = self._depth / (count / reel.count * float(reel.rate))
        return np.float32(self.tokens_per_second) * np.float32(seconds)


class Qwen3Video(_QwenVideo):
    video_processor_type: Literal["Qwen3VLVideoProcessor"] = "Qwen3VLVideoProcessor"
    still: _Qwen3Frames
    do_sample_frames: bool = True
    fps: Positive | None = 2
    max_video_tokens: Annotated[int, Field(ge=1)] = 768

    def _spread(self, reel: Reel, count: int) -> list[int]:
        frames: list[int] = np.linspace(0, reel.count - 1, count).round().astype(int).tolist()
        return frames

    def _cells(self, size: Size, count: int, resolution: Resolution) -> Size:
        still = self.still
        if self.cap_pixels_per_frame:
            share = min(self.max_video_tokens * still.cell**2, still.max_pixels // count)
            most = max(share, int(still.min_pixels * 1.05)) * count
            still = still.model_copy(update={"max_pixels": most})
        if min(size) < still.cell:
            width, height = (int(side * (still.cell / min(size))) for side in size)
            size = width, height
        return still.tokens(size, resolution, self._slices(count) * self._depth)

    def _told(self, reel: Reel, frames: list[int], tokens: int) -> tuple[str, tuple[int, ...]]:
        times, picture = list(map(reel.time_of, frames)), self.markup.spell(tokens)
        slices = (times[start:][: self._depth] for start in range(0, len(times), self._depth))
        return "".join(f"<{(t[0] + t[-1]) / 2:.1f} seconds>{picture}" for t in slices), (0,)
