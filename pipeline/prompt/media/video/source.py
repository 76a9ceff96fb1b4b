"""Opening videos, from whatever form they are given in."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.source import ImageSource, Picture
from greenroom.pipeline.prompt.media.recordings import content_of, reading, without_warnings
from greenroom.pipeline.prompt.media.video.timeline import Timeline

Frames = Sequence[ImageSource] | Array
VideoSource = str | os.PathLike[str] | bytes | tuple[Frames, float]

MAX_FRAMES = 2_000_000
MAX_FRAME_PIXELS = 8192 * 4320
MAX_VIDEO_HOURS = 24


@dataclass(frozen=True)
class Reel:
    """All that a processor chooses by. Frame n is at n / `rate` seconds."""

    count: int
    rate: Fraction
    size: tuple[int, int]

    @property
    def seconds(self) -> float:
        return float(self.count / self.rate)

    def time_of(self, frame: int) -> float:
        return frame / float(self.rate)

    def clock_at(self, frame: int) -> str:
        """As MM:SS."""
        return "{:02}:{:02}".format(*divmod(int(self.time_of(frame)), 60))

    def evenly_spread(self, count: int) -> list[int]:
        """So many frames, from the first on."""
        return [number * self.count // count for number in range(count)]


class Video(Protocol):
    """Known by its content at once, but decoded only on demand, and a frame at a time."""

    name: str
    digest: bytes

    @property
    def reel(self) -> Reel: ...

    def frames(self, numbers: Sequence[int], /) -> Iterator[Image.Image]: ...


def open_video(source: VideoSource | Video, number: int) -> Video:
    if isinstance(source, _File):
        return source
    name = f"video {number}"
    if isinstance(source, str | os.PathLike):
        return _File(os.fspath(source), content_of(Path(source)))
    if isinstance(source, bytes | bytearray):
        return _File(name, bytes(source))
    if not (isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real)):
        kinds = "a path, bytes or (frames, frames a second)"
        raise InputError(f"{name} is a {type(source).__name__}, not {kinds}")
    return _Pictures(name, source[0], float(source[1]))


def check_frame(size: tuple[int, int], name: str) -> None:
    if math.prod(size) > MAX_FRAME_PIXELS:
        limit = f"the limit of {MAX_FRAME_PIXELS:,} pixels"
        raise InputError(f"{name} has frames of {size[0]} by {size[1]}, more than {limit}")


def _checked(reel: Reel, name: str) -> Reel:
    check_frame(reel.size, name)
    if reel.count / reel.rate > MAX_VIDEO_HOURS * 3600:
        raise InputError(f"{name} is longer than the limit of {MAX_VIDEO_HOURS} hours")
    return reel


class _File:
    def __init__(self, name: str, content: Path | bytes) -> None:
        self.name = name
        self._content = content
        self._found: tuple[Timeline, tuple[int, int]] | None = None
        with reading(content, name) as file:
            self.digest = hashlib.file_digest(file, "sha256").digest()

    @property
    def reel(self) -> Reel:
        timeline, size = self._survey()
        return _checked(Reel(timeline.count, timeline.rate, size), self.name)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        from greenroom.pipeline.prompt.media import isolation
        from greenroom.pipeline.prompt.media.video import frames

        timeline, _ = self._survey()
        with reading(self._content, self.name) as file:
            items = isolation.isolated(frames.decoded, file, self.name, timeline, [*numbers])
            yield from without_warnings(items, self.name)

    def _survey(self) -> tuple[Timeline, tuple[int, int]]:
        # Imported on use: FFmpeg is slow to load, and most prompts have no video.
        from greenroom.pipeline.prompt.media import isolation
        from greenroom.pipeline.prompt.media.video import frames

        if self._found is None:
            with reading(self._content, self.name) as file:
                [self._found] = filter(None, isolation.isolated(frames.surveyed, file, self.name))
        return self._found


class _Pictures:
    def __init__(self, name: str, pictures: Frames, rate: float) -> None:
        if not 0 < rate < math.inf:
            raise InputError(f"{name} has the rate {rate:g}, not a number of frames a second")
        if isinstance(pictures, np.ndarray) and pictures.ndim != 4:
            shape = list(pictures.shape)
            raise InputError(f"{name} is {shape}, not [frames, height, width, channels]")
        if not (isinstance(pictures, list | tuple | np.ndarray) and len(pictures)):
            raise InputError(f"{name} has no frames; they come as a list or an array")
        self.name = name
        self._pictures = pictures
        self._rate = Fraction(rate)
        digests = (self._picture(number).digest for number in range(len(pictures)))
        self.digest = hashlib.sha256(b"".join(digests) + str(rate).encode()).digest()

    @property
    def reel(self) -> Reel:
        size = self._picture(0).decode(with_profile=False).size
        return _checked(Reel(len(self._pictures), self._rate, size), self.name)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        return (self._picture(number).decode() for number in numbers)

    def _picture(self, number: int) -> Picture:
        try:
            return Picture.of(self._pictures[number], number + 1)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
