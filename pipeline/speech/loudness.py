"""How loud a sound is from moment to moment, and making its faint voices as loud as the rest."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from greenroom.kernels.arrays import Array

_FRAME_SECONDS = 0.02
_SYLLABLE_FRAMES = 5
_GAP_FRAMES = 7  # longer than the stop inside a word
_WORD_FRAMES = 15
_PAUSE_FRAMES = 25  # longer than the gap inside a word
_BREATH_FRAMES = 50  # longer than the gap inside a sentence

# Levels, in decibels below full scale.
_ORDINARY_DB = -15  # of the vowels in a good recording
_FAINT_DB = -45
_FLOOR_DB = -120

# Differences of level.
_RISE_DB = 8  # hiss and dither waver by 2
_OVERSHADOWED_DB = 20  # a model overlooks a voice that is this much fainter than another


class Loudness:
    def __init__(self, samples: Array, rate: int) -> None:
        self._frame = round(rate * _FRAME_SECONDS)
        padded = np.pad(samples, (0, -len(samples) % self._frame), mode="symmetric")
        # The variance, so that a constant offset does not count as sound.
        power = padded.reshape(-1, self._frame).var(axis=1, dtype=np.float64)
        self._decibels = 10 * np.log10(power.clip(min=10 ** (_FLOOR_DB / 10)))
        self._loudest = float(_sustained(self._decibels, _SYLLABLE_FRAMES).max())  # not a click

    @property
    def is_faint(self) -> bool:
        return self._loudest < _FAINT_DB

    def quietest(self, start: float, end: float) -> float:
        """The middle of the quietest moment between these seconds, or of the last among equals."""
        first, last = int(start / _FRAME_SECONDS), int(end / _FRAME_SECONDS)
        levelled = (self._decibels + self._gains())[first:last]
        moments = sliding_window_view(levelled, _GAP_FRAMES).mean(axis=1)
        quietest = len(moments) - 1 - int(moments[::-1].argmin())
        return (first + quietest + _GAP_FRAMES / 2) * _FRAME_SECONDS

    def levelled(self, samples: Array) -> Array:
        """The samples that were measured, with each faint voice made as loud as the rest."""
        return self.normalised(samples) if self.is_faint else self._amplified(samples, 0)

    def normalised(self, samples: Array) -> Array:
        """Levelled, and then all brought to the level of a good recording."""
        return self._amplified(samples, _ORDINARY_DB - self._loudest)

    def _amplified(self, samples: Array, decibels: float) -> Array:
        if not (gains := self._gains() + decibels).any():
            return samples
        middles = (np.arange(len(gains)) + 0.5) * self._frame
        factors = np.interp(np.arange(len(samples)), middles, 10 ** (gains / 20))
        amplified: Array = (samples - samples.mean()) * factors
        return amplified

    def _gains(self) -> Array:
        """In decibels, for each frame."""
        envelope = -_sustained(-self._decibels, _BREATH_FRAMES)  # over the gaps between words
        loudest = self._loudest
        is_syllable = self._rises(_PAUSE_FRAMES)  # an echo only fades
        # A frame's gain reaches into its neighbours, so it must suit them too.
        ceiling = sliding_window_view(np.pad(envelope, 1, mode="edge"), 3).max(axis=1)
        gains = np.zeros_like(envelope)
        for run in runs(ceiling < loudest - _OVERSHADOWED_DB):
            voice = envelope[run][is_syllable[run]]
            if len(voice) >= _WORD_FRAMES:
                gains[run] = loudest - np.maximum(ceiling[run], np.median(voice))
        return gains

    def _rises(self, frames: int) -> Array:
        """Which frames stand out from the level that is held for so long around them."""
        rises: Array = self._decibels > _sustained(self._decibels, frames) + _RISE_DB
        return rises


def _sustained(levels: Array, frames: int) -> Array:
    """For each frame, the highest level that holds throughout some such stretch around it."""
    frames = min(frames, len(levels))
    lowest = sliding_window_view(levels, frames).min(axis=1)
    around = np.pad(lowest, frames - 1, constant_values=-np.inf)
    highest: Array = sliding_window_view(around, frames).max(axis=1)
    return highest


def runs(flags: Array) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])
