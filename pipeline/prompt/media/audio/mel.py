"""Mel filter banks."""

from typing import Literal

import numpy as np

from greenroom.kernels.arrays import Array

MelScale = Literal["slaney", "htk"]

# Slaney's scale is linear up to its knee; above it, 27 mels multiply the frequency by 6.4.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def mel_filters(
    mels: int,
    fft_size: int,
    rate: int,
    *,
    scale: MelScale,
    low_hz: float = 0,
    high_hz: float | None = None,
    equal_area: bool = False,
) -> Array:
    """Triangles evenly spaced in mels, as float64 [fft_size // 2 + 1, mels].

    Each peaks at 1, or with `equal_area` (Slaney's normalisation) has an area of 1 in hertz.
    """
    low, high = _to_mels(np.array([low_hz, high_hz or rate / 2], np.float64), scale)
    corners = _to_hertz(np.linspace(low, high, mels + 2), scale)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.fft.rfftfreq(fft_size, 1 / rate)[:, np.newaxis]
    rising, falling = (bins - left) / (peak - left), (right - bins) / (right - peak)
    triangles: Array = np.minimum(rising, falling).clip(min=0)
    return triangles * (2 / (right - left)) if equal_area else triangles


def _to_mels(hertz: Array, scale: MelScale) -> Array:
    if scale == "htk":
        return np.asarray(2595 * np.log10(1 + hertz / 700))
    above = _KNEE_MEL + np.log(np.maximum(hertz / _KNEE_HZ, 1)) / _LOG_STEP
    return np.asarray(np.where(hertz < _KNEE_HZ, hertz * _KNEE_MEL / _KNEE_HZ, above))


def _to_hertz(mels: Array, scale: MelScale) -> Array:
    if scale == "htk":
        return np.asarray(700 * (10 ** (mels / 2595) - 1))
    above = _KNEE_HZ * np.exp((mels - _KNEE_MEL) * _LOG_STEP)
    return np.asarray(np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, above))
