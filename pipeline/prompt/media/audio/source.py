"""Opening recordings as a model hears them: mono, float32, at its own sample rate."""

import hashlib
import io
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.audio.mixing import mixed_down
from greenroom.pipeline.prompt.media.recordings import (
    Content,
    content_of,
    reading,
    without_warnings,
)

# A bare array is taken to be at the model's rate.
AudioSource = str | os.PathLike[str] | bytes | Array | tuple[Array, int]

_RATES = (1_000, 768_000)
_MAX_CHANNELS = 8
_BLOCK_SAMPLES = 1 << 16


@dataclass(frozen=True, eq=False)
class Sound:
    """Decoded only on demand, and a block at a time, so it may be of any length."""

    name: str
    content: Content | Array  # an array is [samples, channels]
    rate: int | None = None  # of an array
    max_seconds: float = math.inf  # a longer one is refused, never cut
    track: int | None = None  # counted from 1. None: the one that a player plays
    channel: int | None = None  # likewise. None: all, mixed down

    @staticmethod
    def of(source: "AudioSource | Sound", number: int = 1) -> "Sound":
        if isinstance(source, Sound):
            return source
        name = f"audio {number}"
        if isinstance(source, str | os.PathLike):
            return Sound(os.fspath(source), content_of(Path(source)))
        if isinstance(source, bytes | bytearray):
            return Sound(name, bytes(source))
        if isinstance(source, np.ndarray):
            return Sound(name, _from_array(source, name))
        if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], np.ndarray):
            return Sound(name, _from_array(source[0], name), checked_rate(source[1], name))
        kinds = "a path, bytes, an array or (array, rate)"
        raise InputError(f"{name} is a {type(source).__name__}, not {kinds}")

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self.content, np.ndarray):
            form = f"{self.rate}:{self.content.shape}:".encode()
            return hashlib.sha256(form + self.content.tobytes()).digest()
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def on_track(self, number: int | None) -> "Sound":
        if isinstance(self.content, np.ndarray) and number not in (None, 1):
            raise InputError(f"{self.name} is an array, and has no audio track {number}")
        return replace(self, track=number)

    def channels(self) -> list["Sound"]:
        """Each as a sound of its own."""
        count = self.content.shape[1] if isinstance(self.content, np.ndarray) else self._stated()[1]
        if count > _MAX_CHANNELS:
            raise InputError(
                f"{self.name} has {count} channels; up to {_MAX_CHANNELS} can be split"
            )
        return [replace(self, channel=number + 1) for number in range(count or 1)]

    def check(self) -> None:
        """Raise what its first block can tell is wrong with it."""
        next(self.blocks(_RATES[0]))

    def seconds(self, rate: int) -> float | None:
        """The length, without decoding. A file's header may be off, or may not say."""
        if isinstance(self.content, np.ndarray):
            return len(self.content) / (self.rate or rate)
        return self._stated()[0]

    def blocks(self, rate: int) -> Iterator[Array]:
        count = 0
        for block in self._decoded(rate):
            if not np.isfinite(block).all():
                raise InputError(f"{self.name} has samples that are not finite")
            count += len(block)
            self.check_length(count / rate)
            yield block
        if not count:
            raise InputError(f"{self.name} has no samples")

    def samples(self, rate: int, max_seconds: float) -> Array:
        return np.concatenate(list(replace(self, max_seconds=max_seconds).blocks(rate)))

    def check_length(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            limit = f"the limit of {self.max_seconds:g} seconds"
            raise InputError(f"{self.name} is longer than {limit}")

    def _stated(self) -> tuple[float | None, int]:
        from greenroom.pipeline.prompt.media import isolation
        from greenroom.pipeline.prompt.media.audio import tracks

        with self._open() as file:
            [stated] = isolation.isolated(tracks.stated, file, self.name, self.track)
        return stated

    def _decoded(self, rate: int) -> Iterator[Array]:
        # Imported on use: FFmpeg is slow to load, and most prompts have no sound.
        from greenroom.pipeline.prompt.media import isolation
        from greenroom.pipeline.prompt.media.audio import samples, tracks

        if isinstance(self.content, np.ndarray):
            own_rate = self.rate or rate
            mono = mixed_down(_in_blocks(self.content), own_rate, self.channel)
            yield from samples.resampled(samples.frames_of(mono, own_rate), rate)
            return
        with self._open() as file:
            choice = self.track, self.channel
            items = isolation.isolated(tracks.decoded, file, self.name, rate, *choice)
            yield from without_warnings(items, self.name)

    def _open(self) -> AbstractContextManager[io.BytesIO | io.BufferedReader]:
        assert not isinstance(self.content, np.ndarray)
        return reading(self.content, self.name)


def _from_array(array: Array, name: str) -> Array:
    """Channels may be on either axis. Integers are PCM at their type's full scale."""
    if not array.size:
        raise InputError(f"{name} has no samples")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MAX_CHANNELS):
        raise InputError(f"{name} is {list(array.shape)}, not [samples] or [samples, channels]")
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise InputError(f"{name} is {array.dtype}, not floats, int16 or int32")
    samples = np.asarray(array, np.float32)
    if array.ndim == 2 and np.argmin(array.shape) == 0:
        samples = samples.T
    if array.dtype.kind == "i":
        samples = samples / np.float32(-np.iinfo(array.dtype).min)
    return samples.reshape(len(samples), -1)


def _in_blocks(samples: Array) -> Iterator[Array]:
    return (samples[at : at + _BLOCK_SAMPLES] for at in range(0, len(samples), _BLOCK_SAMPLES))


def checked_rate(rate: object, name: str) -> int:
    lowest, highest = _RATES
    if not (isinstance(rate, Real) and lowest <= float(rate) <= highest):
        raise InputError(f"{name} has the sample rate {rate!r}, not {lowest} to {highest} Hz")
    return round(float(rate))
