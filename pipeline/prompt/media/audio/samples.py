"""From a decoder's frames or a caller's array to mono float32 at one rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.prompt.media.audio.mixing import mixed_down

_BLOCK_SAMPLES = 1 << 16


def frames_of(blocks: Iterable[Array], rate: int) -> Iterator[av.AudioFrame]:
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(block[np.newaxis], format="flt", layout="mono")
        frame.sample_rate = rate
        yield frame


def resampled(
    frames: Iterable[av.AudioFrame], rate: int, channel: int | None = None
) -> Iterator[Array]:
    # Files that were joined end to end can change their format midway.
    for _, run in groupby(frames, lambda f: (f.rate, f.format.name, f.layout.name)):
        resampler = av.AudioResampler(format="flt", rate=rate)
        outputs = chain.from_iterable(map(resampler.resample, chain(run, [None])))  # None flushes
        pieces = (f.to_ndarray().reshape(f.samples, -1) for f in outputs)
        yield from mixed_down(pieces, rate, channel)


def silence(seconds: float, rate: int) -> Iterator[Array]:
    for left in range(round(seconds * rate), 0, -_BLOCK_SAMPLES):
        yield np.zeros(min(left, _BLOCK_SAMPLES), np.float32)
