"""What every family's processor provides. Its fields are the keys of transformers' config."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeVar

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import Component, Tensors
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.prompt.media.image.source import Picture

Size = tuple[int, int]  # width, height
Grid = tuple[int, int, int]  # time, height and width, in patches

# A package's config is bounded, so that it cannot ask for all the memory there is.
Side = Annotated[int, Field(ge=1, le=4096)]
PatchSide = Annotated[int, Field(ge=1, le=64)]
Factor = Annotated[int, Field(ge=1, le=8)]
TokenCount = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
MAX_FPS = 1000
MAX_VIDEO_PIXELS = 1 << 28

_Item = TypeVar("_Item", contravariant=True)


class Resolution(BaseModel, frozen=True):
    detail: Literal["high", "low"] = "high"
    max_pixels: Annotated[int, Field(ge=1)] | None = None  # of a picture, or of each frame
    fps: Annotated[Positive, Field(le=MAX_FPS)] | None = None
    video_pixels: int = MAX_VIDEO_PIXELS  # of all that a video becomes; lowered to make it fit


@dataclass(frozen=True)
class Markup:
    """How a family writes a picture, a video or a sound in a prompt."""

    marker: str  # what the chat template writes, and the processor replaces
    placeholder: str  # the token that one row of features fills
    opening: str = ""
    closing: str = ""

    def spell(self, tokens: int) -> str:
        return self.opening + self.placeholder * tokens + self.closing


@dataclass(frozen=True)
class Layout:
    text: str  # what replaces the marker
    parts: int = 1  # how many times the encoder runs
    grid: Grid | None = None
    times: tuple[int, ...] = (0,)  # the positions of those of its slices that make one run
    excerpt: tuple[int, ...] = ()  # the frames that a video is seen by


class Processor(Protocol[_Item]):
    markup: ClassVar[Markup]

    def measure(self, item: _Item, /) -> Any:
        """All that its layout depends on. This is what decodes it."""

    def layout(self, extent: Any, resolution: Resolution, /) -> Layout: ...

    def prepare(self, item: _Item, resolution: Resolution, /) -> Iterator[Tensors]:
        """The encoder's inputs, in parts whose outputs join along the first axis."""


class ImageProcessor(BaseModel):
    markup: ClassVar[Markup]

    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: Positive | tuple[Positive, Positive, Positive] = 0.5

    def suited_to(self, encoder: Component) -> Self:
        """With any limits that the encoder's graph has and the config does not state."""
        return self

    def all_markup(self) -> str:
        """A text with every token that a picture's layout may have."""
        return self.markup.spell(1)

    def measure(self, picture: Picture) -> Size:
        return picture.decode(with_profile=False).size

    def prepare(self, picture: Picture, resolution: Resolution) -> Iterator[Tensors]:
        return self.feeds(picture.decode(), resolution)

    @abstractmethod
    def layout(self, size: Size, resolution: Resolution) -> Layout: ...

    @abstractmethod
    def feeds(self, image: Image.Image, resolution: Resolution) -> Iterator[Tensors]: ...

    def _levels(self, image: Image.Image) -> Array:
        """float32 [height, width, 3]."""
        # Each of a channel's 256 values is worked out once, and rounded as transformers rounds it.
        table = np.tile(np.arange(256.0), (3, 1)).T
        table = (table * self.rescale_factor if self.do_rescale else table).astype(np.float32)
        if self.do_normalize:
            table = (table - np.array(self.image_mean, "f4")) / np.array(self.image_std, "f4")
        levels: Array = table[np.asarray(image), np.arange(3)]
        return levels

    def _planes(self, image: Image.Image) -> Array:
        """float32 [1, 3, height, width]."""
        return self._levels(image).transpose(2, 0, 1)[np.newaxis]


class AudioProcessor(BaseModel):
    markup: ClassVar[Markup]
    max_seconds: ClassVar[int]

    sampling_rate: int = Field(default=16_000, ge=8_000, le=48_000)

    def measure(self, sound: Sound) -> int:
        samples = len(sound.samples(self.sampling_rate, self.max_seconds))
        if self.markup.placeholder not in self.layout(samples, Resolution()).text:
            raise InputError(f"{sound.name} is too short to make one token")
        return samples

    def prepare(self, sound: Sound, _: Resolution) -> Iterator[Tensors]:
        return self.feeds(sound.samples(self.sampling_rate, self.max_seconds))

    @abstractmethod
    def layout(self, samples: int, _: Resolution) -> Layout: ...

    @abstractmethod
    def feeds(self, samples: Array) -> Iterator[Tensors]: ...
