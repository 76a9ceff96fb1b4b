"""Pixtral and Mistral 3: a picture keeps its shape, and is written as lines of tokens."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from PIL import Image
from pydantic import AliasChoices, AliasPath, Field

from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.processors.base import (
    CLIP_MEAN,
    CLIP_STD,
    Factor,
    ImageProcessor,
    Layout,
    Markup,
    PatchSide,
    Positive,
    Resolution,
    Side,
    Size,
)

_LOW_DETAIL_TOKENS = 256


def _bound(side: str) -> Any:
    places = AliasChoices(AliasPath("size", "longest_edge"), AliasPath("size", side))
    return Field(default=1024, validation_alias=places)


class PixtralLines(ImageProcessor):
    markup = Markup("[IMG]", "[IMG]", closing="[IMG_END]")

    max_width: Side = _bound("width")
    max_height: Side = _bound("height")
    # The pictures' own section has a `patch_size` too, which transformers overrules with this one.
    patch: PatchSide = Field(default=16, validation_alias=AliasPath("processor", "patch_size"))
    spatial_merge_size: Factor = 1
    image_mean: float | tuple[float, float, float] = CLIP_MEAN
    image_std: Positive | tuple[Positive, Positive, Positive] = CLIP_STD
    do_center_crop: Literal[False] = False
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: Literal["[IMG_END]"] = "[IMG_END]"

    def all_markup(self) -> str:
        return super().all_markup() + self.image_break_token

    def layout(self, size: Size, resolution: Resolution) -> Layout:
        columns, rows = self._tokens(size, resolution)
        lines = [self.markup.placeholder * columns] * rows
        return Layout(self.image_break_token.join(lines) + self.markup.closing)

    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]:
        width, height = (tokens * self._cell for tokens in self._tokens(image.size, resolution))
        yield {"pixel_values": self._planes(image.resize((width, height), self.resample))}

    @property
    def _cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch * self.spatial_merge_size

    def _tokens(self, size: Size, resolution: Resolution) -> Size:
        """How many the picture takes, across and down."""
        excess = max(1, size[0] / self.max_width, size[1] / self.max_height)
        short, long = sorted(max(1, math.ceil(int(side / excess) / self._cell)) for side in size)
        budget = min(
            _LOW_DETAIL_TOKENS if resolution.detail == "low" else math.inf,
            (resolution.max_pixels or math.inf) / self._cell**2,
        )
        while long > 1 and short * long > budget:
            long -= 1
            short = math.ceil(long * min(size) / max(size))
        return (long, short) if size[0] > size[1] else (short, long)
