"""Qwen-VL: a picture keeps its shape and, within bounds, its size, and is cut into patches."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AliasChoices, AliasPath, Field

from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.processors.base import (
    CLIP_MEAN,
    CLIP_STD,
    Factor,
    Grid,
    ImageProcessor,
    Layout,
    Markup,
    PatchSide,
    Positive,
    Resolution,
    Size,
)

_LOW_DETAIL_TOKENS = 256
_MAX_ASPECT = 200  # transformers refuses a thinner picture
_START, _PAD, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"

Area = Annotated[int, Field(ge=1, le=1 << 26)]


def bound(name: str, edge: str, default: int) -> Any:
    """Configs have kept the bounds on a picture's area in three places."""
    places = AliasChoices(name, AliasPath("size", edge), AliasPath("size", name))
    return Field(default=default, validation_alias=places)


class QwenPatches(ImageProcessor):
    markup = Markup(_START + _PAD + _END, _PAD, _START, _END)

    min_pixels: Area = bound("min_pixels", "shortest_edge", 3136)
    max_pixels: Area = bound("max_pixels", "longest_edge", 1_003_520)
    patch_size: PatchSide = 14
    merge_size: Factor = 2
    temporal_patch_size: Factor = 2
    image_mean: float | tuple[float, float, float] = CLIP_MEAN
    image_std: Positive | tuple[Positive, Positive, Positive] = CLIP_STD

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        columns, rows = self.tokens(size, resolution)
        return Layout(self.markup.spell(columns * rows), grid=self.grid(columns, rows))

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        yield self.patches([image], self.tokens(image.size, resolution))

    def patches(self, frames: Sequence[Image.Image], tokens: Size) -> Tensors:
        """Of one slice in time. Its last frame is repeated to fill it."""
        (columns, rows), merge, patch = tokens, self.merge_size, self.patch_size
        size = columns * self.cell, rows * self.cell
        levels = [self._levels(frame.resize(size, self.resample)) for frame in frames]
        levels += levels[-1:] * (self.temporal_patch_size - len(levels))
        # The patches of one token lie together. Each is [channel, time, y, x].
        cells = (each.reshape(rows, merge, patch, columns, merge, patch, 3) for each in levels)
        patches = np.stack([each.transpose(0, 3, 1, 4, 6, 2, 5) for each in cells], axis=5)
        return {
            "pixel_values": patches.reshape(rows * columns * merge**2, -1),
            "image_grid_thw": np.array([self.grid(columns, rows)]),
        }

    @property
    def cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.merge_size

    def grid(self, columns: int, rows: int, slices: int = 1) -> Grid:
        return slices, rows * self.merge_size, columns * self.merge_size

    def tokens(self, size: Size, resolution: Resolution, frames: int = 1) -> Size:
        """How many a picture takes, across and down, if so many `frames` share the bounds."""
        cell_area = self.cell**2
        most = min(self.max_pixels, frames * (resolution.max_pixels or self.max_pixels))
        if resolution.detail == "low":
            most = min(most, frames * _LOW_DETAIL_TOKENS * cell_area)
        columns, rows = _fit(size, self.cell, min(self.min_pixels, most), most, frames)

        # Rounding a thin picture's short side up can overshoot the bound. That is kept where
        # transformers has an answer to match; elsewhere the long side gives way.
        budget = max(1, most // frames // cell_area)
        is_strict = most < self.max_pixels or max(size) > _MAX_ASPECT * min(size)
        if is_strict and columns * rows > budget:
            short = min(columns, rows, math.isqrt(budget))
            return (budget // short, short) if columns > rows else (short, budget // short)
        return columns, rows


def _fit(size: Size, cell: int, least: int, most: int, frames: int) -> Size:
    """The nearest grid of whole cells whose area in pixels lies within the bounds."""
    columns, rows = (round(side / cell) for side in size)
    area, given = frames * columns * rows * cell**2, frames * math.prod(size)
    if area > most:
        shrinkage = math.sqrt(given / most)
        columns, rows = (max(1, math.floor(side / shrinkage / cell)) for side in size)
    elif area < least:
        growth = math.sqrt(least / given)
        columns, rows = (math.ceil(side * growth / cell) for side in size)
    return columns, rows
