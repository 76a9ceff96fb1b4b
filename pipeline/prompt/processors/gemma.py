"""Gemma's pictures: one fixed size up to 3n, and from 4 on any shape within a budget of tokens."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import AliasPath, Field

from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.processors.base import (
    Factor,
    ImageProcessor,
    Layout,
    Markup,
    PatchSide,
    Resolution,
    Side,
    Size,
    TokenCount,
)

_LOW_DETAIL_TOKENS = 70  # the smallest budget that Gemma 4 offers


class Gemma3Square(ImageProcessor):
    markup = Markup(
        "<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>", "<end_of_image>\n\n"
    )

    width: Side = Field(default=224, validation_alias=AliasPath("size", "width"))
    height: Side = Field(default=224, validation_alias=AliasPath("size", "height"))
    image_seq_length: TokenCount = 256
    resample: Image.Resampling = Image.Resampling.BILINEAR
    do_pan_and_scan: Literal[False] = False

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        return Layout(self.markup.spell(self.image_seq_length))

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        yield {"pixel_values": self._planes(image.resize((self.width, self.height), self.resample))}


class Gemma3nSquare(Gemma3Square):
    markup = replace(Gemma3Square.markup, marker="<image_soft_token>")

    resample: Image.Resampling = Image.Resampling.BICUBIC


class Gemma4Patches(ImageProcessor):
    """A picture is scaled, up or down, to fill its budget. Spare patches have the position -1."""

    markup = Markup("<|image|>", "<|image|>", "<|image>", "<image|>")

    patch_size: PatchSide = 16
    pooling_kernel_size: Factor = 3
    max_soft_tokens: TokenCount = 280
    do_normalize: bool = False

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        return Layout(self.markup.spell(math.prod(self._tokens(size, self._budget(resolution)))))

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        budget, patch, pool = self._budget(resolution), self.patch_size, self.pooling_kernel_size
        columns, rows = (tokens * pool for tokens in self._tokens(image.size, budget))
        levels = self._levels(image.resize((columns * patch, rows * patch), self.resample))
        patches = (
            levels.reshape(rows, patch, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
        )
        y, x = np.divmod(np.arange(len(patches)), columns)
        spare = (0, budget * pool**2 - len(patches)), (0, 0)
        yield {
            "pixel_values": np.pad(patches, spare)[np.newaxis],
            "image_position_ids": np.pad(np.c_[x, y], spare, constant_values=-1)[np.newaxis],
        }

    @property
    def _cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.pooling_kernel_size

    def _budget(self, resolution: Resolution) -> int:
        tokens = self.max_soft_tokens
        if resolution.detail == "low":
            tokens = min(tokens, _LOW_DETAIL_TOKENS)
        if resolution.max_pixels:
            tokens = min(tokens, resolution.max_pixels // self._cell**2)
        return max(1, tokens)

    def _tokens(self, size: Size, budget: int) -> Size:
        """How many the picture takes, across and down."""
        scale = math.sqrt(budget * self._cell**2 / math.prod(size))
        columns, rows = (math.floor(scale * side / self._cell) for side in size)
        if columns and rows:
            return columns, rows
        length = min(max(size) // min(size), budget)  # too thin: it becomes one line of tokens
        return (length, 1) if size[0] > size[1] else (1, length)
