"""Cutting a picture into the tiles of an encoder, and the text that stands for them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Protocol

import numpy as np
from PIL import Image
from pydantic import AliasPath, BaseModel, Field, ValidationError

from greenroom.pipeline.errors import InputError, ModelError, one_line
from greenroom.pipeline.files import read_mapping_if_present
from greenroom.pipeline.package.spec import Tensors

Size = tuple[int, int]  # width, height


class Resolution(BaseModel, frozen=True):
    detail: Literal["high", "low"] = "high"
    max_pixels: Annotated[int, Field(ge=1)] | None = None


class ImageProcessor(Protocol):
    def layout(self, size: Size, resolution: Resolution) -> tuple[str, int]:
        """The text that replaces the picture's placeholder, and how many parts `feeds` yields."""

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        """The encoder's inputs, by port, in parts whose outputs join along the first axis."""


class Idefics3Tiling(BaseModel):
    """A grid of tiles, row by row, then the whole picture as one more tile.

    Every resize of the reference processor is kept, as each one changes the pixels.
    """

    longest_edge: int = Field(
        1456, ge=1, le=4096, validation_alias=AliasPath("size", "longest_edge")
    )
    tile: int = Field(
        364, ge=1, le=4096, validation_alias=AliasPath("max_image_size", "longest_edge")
    )
    image_seq_len: int = Field(169, ge=1, le=4096)
    resample: Image.Resampling = Image.Resampling.LANCZOS
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_image_splitting: bool = True
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True

    def layout(self, size: Size, resolution: Resolution) -> tuple[str, int]:
        _, (columns, rows) = self._plan(size, resolution)
        edge, slots = "<fake_token_around_image>", "<image>" * self.image_seq_len
        whole = f"{edge}<global-img>{slots}{edge}"
        if rows * columns == 1:
            return whole, 1
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(columns))
            for row in range(rows)
        ]
        return "\n".join([*lines, "", whole]), rows * columns + 1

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
            long_tiles = math.ceil(max(scaled) / self.tile)
            grid = _with_long_side(scaled, long_tiles * self.tile)
            columns, rows = (max(1, math.ceil(side / self.tile)) for side in grid)
            if columns * rows * self.tile**2 <= (resolution.max_pixels or math.inf):
                break
        return scaled, (columns, rows)

    def _pixels(self, tile: Image.Image) -> Tensors:
        levels = (np.asarray(tile) * self.rescale_factor).astype(np.float32)
        normal = (levels - np.array(self.image_mean, "f4")) / np.array(self.image_std, "f4")
        return {"pixel_values": np.ascontiguousarray(normal.transpose(2, 0, 1)[None])}


def _with_long_side(size: Size, length: int) -> Size:
    aspect = size[0] / size[1]
    return (length, int(length / aspect)) if aspect >= 1 else (int(length * aspect), length)


def _scale(size: Size, length: int) -> Size:
    """The short side is rounded up to even."""
    width, height = _with_long_side(size, length)
    if size[0] >= size[1]:
        return width, max(1, height + height % 2)
    return max(1, width + width % 2), height


_PROCESSORS = {"Idefics3ImageProcessor": Idefics3Tiling}


def load_image_processor(folder: Path) -> ImageProcessor:
    config = read_mapping_if_present(folder / "processor_config.json")
    own = config.get("image_processor") or read_mapping_if_present(
        folder / "preprocessor_config.json"
    )
    kind = str(own.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    if kind not in _PROCESSORS:
        found = (
            f"the image processor {kind} is not supported" if own else "it has no image processor"
        )
        raise InputError(f"this model takes pictures only as `tensors`: {found}")
    try:
        return _PROCESSORS[kind].model_validate(config | own)
    except ValidationError as error:
        raise ModelError(f"{folder}: unsupported image processor: {one_line(error)}") from None
