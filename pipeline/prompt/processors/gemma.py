"""Gemma's pictures: one fixed size up to 3n, and from 4 on any shape within a budget of tokens."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from PIL import Image
from pydantic import AliasPath, Field

from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.layouts.tracing import position_limits
from greenroom.pipeline.package.spec import Component, Tensors
from greenroom.pipeline.prompt.processors.base import (
    Factor,
    ImageProcessor,
    Layout,
    Markup,
    PatchSide,
    Positive,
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
    image_mean: float | tuple[float, float, float] = 0
    image_std: Positive | tuple[Positive, Positive, Positive] = 1
    position_embedding_size: int = Field(default=10_240, ge=1)  # the most patches along a side

    def suited_to(self, encoder: Component) -> Self:
        # The encoder raises the padding's -1 to 0, and looks the result up in its tables.
        graph = Graph(encoder.path)
        raised = [node.output[0] for node in graph.nodes("Clip") if not any(node.input[2:])]
        tables = [rows for name in raised for rows in position_limits(graph, name, ())]
        return self.model_copy(update={"position_embedding_size": min(tables)}) if tables else self

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        return Layout(self.markup.spell(math.prod(self.tokens(size, resolution))))

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        budget, patch, pool = self._budget(resolution), self.patch_size, self.pooling_kernel_size
        columns, rows = (tokens * pool for tokens in self.tokens(image.size, resolution))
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
    def cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch_size * self.pooling_kernel_size

    def _budget(self, resolution: Resolution) -> int:
        tokens = self.max_soft_tokens
        if resolution.detail == "low":
            tokens = min(tokens, _LOW_DETAIL_TOKENS)
        if resolution.max_pixels:
            tokens = min(tokens, resolution.max_pixels // self.cell**2)
        return max(1, tokens)

    def tokens(self, size: Size, resolution: Resolution) -> Size:
        """How many the picture takes, across and down."""
        budget = self._budget(resolution)
        scale = math.sqrt(budget * self.cell**2 / math.prod(size))
        short, long = sorted(math.floor(scale * side / self.cell) for side in size)
        if not short:  # too thin: it becomes one line of tokens
            short, long = 1, min(max(size) // min(size), budget)
        if long > (longest := max(1, self.position_embedding_size // self.pooling_kernel_size)):
            short, long = max(1, longest * min(size) // max(size)), longest
        return (long, short) if size[0] > size[1] else (short, long)
