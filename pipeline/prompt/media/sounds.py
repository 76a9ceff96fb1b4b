"""Opening recordings as a model hears them: mono, float32, at its own sample rate."""

import hashlib
import io
import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, one_line

if TYPE_CHECKING:  # imported on use: FFmpeg is slow to load, and most prompts have no sound
    from av import AudioFrame
    from av.container import InputContainer

logger = logging.getLogger(__name__)

# A bare array is taken to be at the model's rate.
AudioSource = str | os.PathLike[str] | bytes | Array | tuple[Array, int]

MAX_PIPED_BYTES = 1 << 30
_RATES = (1_000, 768_000)
_MAX_CHANNELS = 8
_BLOCK_SAMPLES = 1 << 16
# Not all that FFmpeg knows: playlists and their kin make it open the files and URLs they name.
_FFMPEG_LIMITS = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,ape,wv,mp3,aac,ac3,eac3,amr,ogg,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts",
    "protocol_whitelist": "none",
}


@dataclass(frozen=True, eq=False)
class Sound:
    """Decoded only on demand, and a block at a time, so it may be of any length."""

    name: str
    content: Path | bytes | Array
    rate: int | None = None  # of an array
    max_seconds: float = math.inf  # a longer one is refused, never cut

    @staticmethod
    def of(source: "AudioSource | Sound", number: int = 1) -> "Sound":
        if isinstance(source, Sound):
            return source
        name = f"audio {number}"
        if isinstance(source, str | os.PathLike):
            return Sound(os.fspath(source), _file(Path(source)))
        if isinstance(source, bytes | bytearray):
            return Sound(name, bytes(source))
        if isinstance(source, np.ndarray):
            return Sound(name, _from_array(source, name))
        if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], np.ndarray):
            return Sound(name, _from_array(source[0], name), _checked_rate(source[1], name))
        kinds = "a path, bytes, an array or (array, rate)"
        raise InputError(f"{name} is a {type(source).__name__}, not {kinds}")

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self.content, np.ndarray):
            return hashlib.sha256(f"{self.rate}:".encode() + self.content.tobytes()).digest()
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").digest()

    def check(self) -> None:
        """Raise what its first block can tell is wrong with it."""
        next(self.blocks(_RATES[0]))

    def seconds(self, rate: int) -> float | None:
        """The length, without decoding. A file's header may be off, or may not say."""
        if isinstance(self.content, np.ndarray):
            return len(self.content) / (self.rate or rate)
        with self._container() as container:
            return container.duration / 1e6 if container.duration else None

    def blocks(self, rate: int) -> Iterator[Array]:
        count = 0
        for block in _resampled(self._frames(rate), rate, self.name):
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

    def _frames(self, default_rate: int) -> Iterator["AudioFrame"]:
        import av

        if isinstance(self.content, np.ndarray):
            for start in range(0, len(self.content), _BLOCK_SAMPLES):
                block = self.content[np.newaxis, start : start + _BLOCK_SAMPLES]
                frame = av.AudioFrame.from_ndarray(block, format="flt", layout="mono")
                frame.sample_rate = self.rate or default_rate
                yield frame
            return
        skipped = 0
        with self._container() as container:
            for packet in container.demux(container.streams.audio[0]):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:  # players skip these too; MP3s often end in one
                    skipped += 1
        if skipped:
            logger.warning("%s: skipped %d damaged packets", self.name, skipped)

    @contextmanager
    def _container(self) -> Iterator["InputContainer"]:
        import av

        # Before 19, which needs a newer Python than we do, PyAV refuses tags that are not UTF-8.
        is_strict = int(av.__version__.partition(".")[0]) < 19
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
        with self._open() as file:
            try:
                container = av.open(file, "r", container_options=_FFMPEG_LIMITS, **lenient)
            except (av.FFmpegError, OSError):
                raise InputError(f"{self.name} is not audio in a known format") from None
            with container:
                if not container.streams.audio:
                    raise InputError(f"{self.name} has no audio track")
                try:
                    yield container
                except av.FFmpegError as error:
                    raise InputError(f"{self.name} is damaged: {one_line(error)}") from error

    @contextmanager
    def _open(self) -> Iterator[io.BytesIO | io.BufferedReader]:
        assert not isinstance(self.content, np.ndarray)
        if isinstance(self.content, bytes):
            yield io.BytesIO(self.content)
            return
        try:
            # By descriptor, so that the content decides the format and the file's name does not.
            with os.fdopen(os.open(self.content, os.O_RDONLY), "rb") as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {one_line(error)}") from error


def _resampled(frames: Iterable["AudioFrame"], rate: int, name: str) -> Iterator[Array]:
    import av

    # Files that were joined end to end can change their format midway.
    for (own_rate, *_), run in groupby(frames, lambda f: (f.rate, f.format.name, f.layout.name)):
        _checked_rate(own_rate, name)
        resampler = av.AudioResampler(format="flt", rate=rate)
        for frame in chain(run, [None]):  # None flushes
            for resampled in resampler.resample(frame):
                # Not FFmpeg's own downmix, which would make two equal channels 3 dB louder.
                yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)


def _file(path: Path) -> Path | bytes:
    """A pipe can be read only once, so its content is kept."""
    try:
        with path.expanduser().open("rb") as file:
            if file.seekable():
                return path.expanduser().absolute()
            content = file.read(MAX_PIPED_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {str(path)[:200]}: {one_line(error)}") from error
    if len(content) > MAX_PIPED_BYTES:
        raise InputError(f"{path} gave more than a pipe's limit of {MAX_PIPED_BYTES >> 30} GiB")
    return content


def _from_array(array: Array, name: str) -> Array:
    """Channels may be on either axis. Integers are PCM at their type's full scale."""
    if not array.size:
        raise InputError(f"{name} has no samples")
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MAX_CHANNELS):
        raise InputError(f"{name} is {list(array.shape)}, not [samples] or [samples, channels]")
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise InputError(f"{name} is {array.dtype}, not floats, int16 or int32")
    mono = array.mean(axis=int(np.argmin(array.shape)), dtype="f4") if array.ndim == 2 else array
    if array.dtype.kind == "i":
        mono = mono.astype(np.float32) / -np.iinfo(array.dtype).min
    return np.ascontiguousarray(mono, np.float32)


def _checked_rate(rate: object, name: str) -> int:
    lowest, highest = _RATES
    if not (isinstance(rate, Real) and lowest <= float(rate) <= highest):
        raise InputError(f"{name} has the sample rate {rate!r}, not {lowest} to {highest} Hz")
    return round(float(rate))
