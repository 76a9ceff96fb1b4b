"""Qwen-VL: a picture keeps its shape and, within bounds, its size, and is cut into patches."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import AliasChoices, AliasPath, Field

from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.processors.base import (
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

_Area = Annotated[int, Field(ge=1, le=1 << 26)]


def _bound(name: str, edge: str, default: int) -> Any:
    """Configs have kept the bounds on a picture's area in three places."""
    places = AliasChoices(name, AliasPath("size", edge), AliasPath("size", name))
    return Field(default=default, validation_alias=places)


class QwenPatches(ImageProcessor):
    markup = Markup(_START + _PAD + _END, _PAD, _START, _END)

    min_pixels: _Area = _bound("min_pixels", "shortest_edge", 3136)
    max_pixels: _Area = _bound("max_pixels", "longest_edge", 1_003_520)
    patch_size: PatchSide = 14
    merge_size: Factor = 2
    temporal_patch_size: Factor = 2
    image_mean: float | tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: Positive | tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        columns, rows = self._tokens(size, resolution)
        return Layout(self.markup.spell(columns * rows), grid=self._grid(columns, rows))

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        columns, rows = self._tokens(image.size, resolution)
        merge, patch = self.merge_size, self.patch_size
        levels = self._levels(
            image.resize((columns * self._cell, rows * self._cell), self.resample)
        )
        # The patches of one token lie together. Each is [channel, time, y, x], a still video.
        cells = levels.reshape(rows, merge, patch, columns, merge, patch, 3, 1)
        patches = cells.transpose(0, 3, 1, 4, 6, 7, 2, 5).repeat(self.temporal_patch_size, axis=5)
        yield {
            "pixel_values": patches.reshape(rows * columns * merge**2, -1),
            "image_grid_thw": np.array([self._grid(columns, rows)]),
        }

    @property
    def _cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.merge_size

    def _grid(self, columns: int, rows: int) -> Grid:
        return 1, rows * self.merge_size, columns * self.merge_size

    def _tokens(self, size: Size, resolution: Resolution) -> Size:
        """How many the picture takes, across and down."""
        cell_area = self._cell**2
        most = min(self.max_pixels, resolution.max_pixels or self.max_pixels)
        if resolution.detail == "low":
            most = min(most, _LOW_DETAIL_TOKENS * cell_area)
        columns, rows = _fit(size, self._cell, min(self.min_pixels, most), most)

        # Rounding a thin picture's short side up can overshoot the bound. That is kept where
        # transformers has an answer to match; elsewhere the long side gives way.
        budget = max(1, most // cell_area)
        is_strict = most < self.max_pixels or max(size) > _MAX_ASPECT * min(size)
        if is_strict and columns * rows > budget:
            short = min(columns, rows, math.isqrt(budget))
            return (budget // short, short) if columns > rows else (short, budget // short)
        return columns, rows


def _fit(size: Size, cell: int, least: int, most: int) -> Size:
    """The nearest grid of whole cells whose area in pixels lies within the bounds."""
    columns, rows = (round(side / cell) for side in size)
    area = columns * rows * cell**2
    if area > most:
        shrinkage = math.sqrt(math.prod(size) / most)
        columns, rows = (max(1, math.floor(side / shrinkage / cell)) for side in size)
    elif area < least:
        growth = math.sqrt(least / math.prod(size))
        columns, rows = (math.ceil(side * growth / cell) for side in size)
    return columns, rows
