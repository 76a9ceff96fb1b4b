"""Where a recording is silent, where it pauses and where it is faint, from its loudness alone."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from greenroom.kernels.arrays import Array

_FRAME_SECONDS = 0.02
_SYLLABLE_FRAMES = 5
_WORD_FRAMES = 15
_PAUSE_FRAMES = 25  # longer than the gap inside a word
_BREATH_FRAMES = 50  # longer than the gap inside a sentence
_BACKGROUND_FRAMES = 100  # no voice holds its level for so long

# Levels, in decibels below full scale.
_ORDINARY_DB = -15  # of the vowels in a good recording
_FAINT_DB = -45
_PLAIN_DB = -65  # anything louder is a sound, even if it is steady
_FLOOR_DB = -120

# Differences of level.
_RISE_DB = 8  # hiss and dither waver by 2
_LOUD_WITHIN_DB = 15  # of the loudest frames
_STEADY_WITHIN_DB = 12  # clear speech spans 30 or more
_OVERSHADOWED_DB = 20  # a model overlooks a voice that is this much fainter than another


class Loudness:
    """Of a stretch of samples, frame by frame. Places in it count samples.

    Silence is what does not rise above its own background, so a voice is found at any level.
    """

    def __init__(self, samples: Array, rate: int) -> None:
        self._length = len(samples)
        self._frame = round(rate * _FRAME_SECONDS)
        padded = np.pad(samples, (0, -len(samples) % self._frame), mode="symmetric")
        # The variance, so that a constant offset does not count as sound.
        power = padded.reshape(-1, self._frame).var(axis=1, dtype=np.float64)
        self._decibels = 10 * np.log10(power.clip(min=10 ** (_FLOOR_DB / 10)))
        self._is_audible = (self._decibels > _PLAIN_DB) | self._rises(_BACKGROUND_FRAMES)
        self._audible = np.flatnonzero(self._is_audible) * self._frame
        self._loudest = float(_sustained(self._decibels, _SYLLABLE_FRAMES).max())  # not a click

    @property
    def first_sound(self) -> int:
        return int(self._audible[0]) if self._audible.size else self._length

    @property
    def is_steady(self) -> bool:
        """Hiss and hum are, and so is a voice that they drown."""
        audible = self._decibels[self._is_audible]
        if len(audible) <= _SYLLABLE_FRAMES:
            return True
        levels = sliding_window_view(audible, _SYLLABLE_FRAMES).mean(axis=1)
        return bool(levels.max() - np.percentile(levels, 5) < _STEADY_WITHIN_DB)

    @property
    def is_faint(self) -> bool:
        return self._loudest < _FAINT_DB

    @property
    def is_barely_audible(self) -> bool:
        return bool(self._decibels.max() <= _PLAIN_DB)

    def audible_seconds(self, *, since: float) -> float:
        return _seconds(self._is_audible, since)

    def loud_seconds(self, *, since: float) -> float:
        """Unlike audible ones, they leave out the noise behind a voice."""
        levelled = self._decibels + self._gains()
        is_loud = levelled > np.percentile(levelled, 95) - _LOUD_WITHIN_DB
        return _seconds(is_loud & self._is_audible, since)

    def first_silence(self, at_least: int) -> int | None:
        """Where the first silence of that length after a sound begins."""
        ends = self._audible + self._frame
        gaps = np.append(self._audible[1:], self._length) - ends
        return next(map(int, ends[gaps >= at_least]), None)

    def best_pause(self, earliest: int) -> int:
        """The middle of the quietest stretch, or of the last among equals."""
        skipped, levelled = earliest // self._frame, self._decibels + self._gains()
        stretches = sliding_window_view(levelled[skipped:], _PAUSE_FRAMES).mean(axis=1)
        quietest = len(stretches) - 1 - int(stretches[::-1].argmin())
        return (skipped + quietest + _PAUSE_FRAMES // 2) * self._frame

    def levelled(self, samples: Array) -> Array:
        """The samples that were measured, with each faint voice made as loud as the rest."""
        if not (gains := self._gains()).any():
            return samples
        middles = (np.arange(len(gains)) + 0.5) * self._frame
        factors = np.interp(np.arange(len(samples)), middles, 10 ** (gains / 20))
        levelled: Array = (samples - samples.mean()) * factors
        return levelled

    def _gains(self) -> Array:
        """In decibels, for each frame."""
        envelope = -_sustained(-self._decibels, _BREATH_FRAMES)  # over the gaps between words
        loudest = self._loudest
        is_syllable = self._rises(_PAUSE_FRAMES)  # an echo only fades
        # A frame's gain reaches into its neighbours, so it must suit them too.
        ceiling = sliding_window_view(np.pad(envelope, 1, mode="edge"), 3).max(axis=1)
        gains = np.zeros_like(envelope)
        for run in _runs(ceiling < loudest - _OVERSHADOWED_DB):
            voice = envelope[run][is_syllable[run]]
            if len(voice) >= _WORD_FRAMES:
                gains[run] = loudest - np.maximum(ceiling[run], np.median(voice))
        return gains + (_ORDINARY_DB - loudest if self.is_faint else 0)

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


def _runs(flags: Array) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])


def _seconds(flags: Array, since: float) -> float:
    return int(flags[round(since / _FRAME_SECONDS) :].sum()) * _FRAME_SECONDS
