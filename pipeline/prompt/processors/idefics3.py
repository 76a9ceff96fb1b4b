"""Idefics3 and SmolVLM: a picture is cut into the square tiles that their encoder takes."""

import math
from collections.abc import Iterator
from itertools import starmap

import numpy as np
from PIL import Image
from pydantic import AliasPath, Field

from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.processors.base import (
    ImageProcessor,
    Layout,
    Markup,
    Resolution,
    Side,
    Size,
    TokenCount,
)

_EDGE = "<fake_token_around_image>"
_MOST_NAMED = 6  # the rows and columns that the family has tokens for


class Idefics3Tiling(ImageProcessor):
    """A grid of tiles, row by row, then the whole picture as one more tile.

    Every resize of the reference processor is kept, as each one changes the pixels.
    """

    markup = Markup("<image>", "<image>", f"{_EDGE}<global-img>", _EDGE)

    longest_edge: Side = Field(default=1456, validation_alias=AliasPath("size", "longest_edge"))
    tile: Side = Field(default=364, validation_alias=AliasPath("max_image_size", "longest_edge"))
    image_seq_len: TokenCount = 169
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_image_splitting: bool = True

    def all_markup(self) -> str:
        places = starmap(_place, np.ndindex(_MOST_NAMED, _MOST_NAMED))
        return super().all_markup() + "".join(places)

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        _, (columns, rows) = self._plan(size, resolution)
        whole = self.markup.spell(self.image_seq_len)
        if rows * columns == 1:
            return Layout(whole)
        slots = self.markup.placeholder * self.image_seq_len
        lines = [
            "".join(_place(row, column) + slots for column in range(columns)) for row in range(rows)
        ]
        return Layout("\n".join([*lines, "", whole]), parts=rows * columns + 1)

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        scaled, (columns, rows) = self._plan(image.size, resolution)
        side = self.tile
        image = image.resize(scaled, self.resample)
        image = image.resize((columns * side, rows * side), self.resample)
        for row, column in np.ndindex(rows, columns):
            left, top = column * side, row * side
            yield self._pixels(image.crop((left, top, left + side, top + side)))
        if rows * columns > 1:
            yield self._pixels(image.resize((side, side), self.resample))

    def _plan(self, size: Size, resolution: Resolution) -> tuple[Size, Size]:
        """The size that the picture is first scaled to, and its grid."""
        if resolution.detail == "low" or not self.do_image_splitting:
            return _scale(size, self.longest_edge), (1, 1)
        for edge in range(self.longest_edge, 0, -self.tile):
            scaled = _scale(size, edge)
            long_tiles = ceil_div(max(scaled), self.tile)
            grid = _with_long_side(scaled, long_tiles * self.tile)
            columns, rows = (max(1, ceil_div(side, self.tile)) for side in grid)
            if columns * rows * self.tile**2 <= (resolution.max_pixels or math.inf):
                break
        return scaled, (columns, rows)

    def _pixels(self, tile: Image.Image) -> Tensors:
        seen = np.ones((1, tile.height, tile.width), bool)
        return {"pixel_values": self._planes(tile), "pixel_attention_mask": seen}


def _place(row: int, column: int) -> str:
    return f"{_EDGE}<row_{row + 1}_col_{column + 1}>"


def _with_long_side(size: Size, length: int) -> Size:
    aspect = size[0] / size[1]
    return (length, int(length / aspect)) if aspect >= 1 else (int(length * aspect), length)


def _scale(size: Size, length: int) -> Size:
    """The short side is rounded up to even."""
    width, height = _with_long_side(size, length)
    if size[0] >= size[1]:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height
