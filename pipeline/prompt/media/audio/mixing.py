"""Mixing channels down to one: their mean, but where they would cancel each other.

FFmpeg's own downmix cancels them too, and makes two equal channels 3 dB louder.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from greenroom.kernels.arrays import Array

_STRETCH_SECONDS = 0.5  # judged apart, since a recording may be inverted only in places
_MOMENTS = 5  # in a stretch
# The share of two channels' energy that their sum loses: over a stretch, or in one moment of it.
_LASTING_LOSS, _BRIEF_LOSS = 0.4, 0.95
_AUDIBLE = 1e-3  # of a stretch's energy
# Not -1, which would cancel whatever the two channels have in phase.
_OPPOSED_WEIGHT = -1 / 3


def mixed_down(pieces: Iterable[Array], rate: int, only: int | None = None) -> Iterator[Array]:
    """`pieces` are float32 [samples, channels], of any lengths.

    `only` takes that channel alone, counted from 1. It is silent where there is none.
    """
    for stretch in _stretches(pieces, round(_STRETCH_SECONDS * rate)):
        if only:
            yield stretch[:, only - 1 : only].sum(axis=1)
        elif ((weights := _weights(stretch)) == 1).all():
            yield stretch.mean(axis=1)
        else:
            yield stretch @ (weights / np.abs(weights).sum()).astype(np.float32)


def _stretches(pieces: Iterable[Array], size: int) -> Iterator[Array]:
    """The last one takes the remainder, which alone would be too short to judge."""
    held: list[Array] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= 2 * size:
            *whole, rest = np.split(np.concatenate(held), range(size, count - size + 1, size))
            yield from whole
            held, count = [rest], len(rest)
    if count:
        yield np.concatenate(held)


def _weights(stretch: Array) -> Array:
    weights = np.ones(stretch.shape[1])
    if len(weights) > 1 and len(stretch) >= _MOMENTS and np.isfinite(stretch).all():
        for channel, rivals in enumerate(_opposed(stretch)):
            if (rivals[:channel] & (weights[:channel] == 1)).any():
                weights[channel] = _OPPOSED_WEIGHT
    return weights


def _opposed(stretch: Array) -> Array:
    """bool [channels, channels]."""
    length, channels = stretch.shape
    moments = stretch[: length - length % _MOMENTS].T.astype(np.float64, order="C")
    moments = moments.reshape(channels, _MOMENTS, -1).swapaxes(0, 1)
    moments -= moments.mean(axis=2, keepdims=True)  # a steady offset is no sound
    products = moments @ moments.swapaxes(1, 2)
    own = products.diagonal(axis1=1, axis2=2)
    energy, lost = own[:, :, np.newaxis] + own[:, np.newaxis], -2 * products
    lasting = lost.sum(axis=0) > _LASTING_LOSS * energy.sum(axis=0)
    brief = (lost > _BRIEF_LOSS * energy) & (energy > _AUDIBLE * energy.sum(axis=0))
    opposed: Array = lasting | brief.any(axis=0)
    return opposed
