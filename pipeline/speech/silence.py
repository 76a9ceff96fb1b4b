"""Where a recording is silent, and where it pauses, told from its loudness alone."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from greenroom.kernels.arrays import Array

_FRAME_SECONDS = 0.02
_SILENT_DB = -65  # below full scale
_FLOOR_DB = -90
_LOUD_WITHIN_DB = 15  # of the loudest frames
_STEADY_WITHIN_DB = 12  # clear speech spans 30 or more
_SYLLABLE_FRAMES = 5
_PAUSE_FRAMES = 25  # longer than the gap inside a word


class Loudness:
    """Of a stretch of samples, frame by frame. Places in it count samples."""

    def __init__(self, samples: Array, rate: int) -> None:
        self._length = len(samples)
        self._frame = round(rate * _FRAME_SECONDS)
        padded = np.pad(samples, (0, -len(samples) % self._frame), mode="edge")
        # The variance, so that a constant offset does not count as sound.
        power = padded.reshape(-1, self._frame).var(axis=1, dtype=np.float64)
        self._decibels = 10 * np.log10(power.clip(min=10 ** (_FLOOR_DB / 10)))
        self._audible = np.flatnonzero(self._decibels > _SILENT_DB) * self._frame

    @property
    def first_sound(self) -> int:
        return int(self._audible[0]) if self._audible.size else self._length

    @property
    def is_steady(self) -> bool:
        """Hiss and hum are, and so is a voice that they drown."""
        audible = self._decibels[self._decibels > _SILENT_DB]
        if len(audible) <= _SYLLABLE_FRAMES:
            return True
        levels = sliding_window_view(audible, _SYLLABLE_FRAMES).mean(axis=1)
        return bool(levels.max() - np.percentile(levels, 5) < _STEADY_WITHIN_DB)

    def audible_seconds(self, *, since: float) -> float:
        return self._seconds_above(_SILENT_DB, since)

    def loud_seconds(self, *, since: float) -> float:
        """Unlike audible ones, they leave out the noise behind a voice."""
        loudest = float(np.percentile(self._decibels, 95))
        return self._seconds_above(max(_SILENT_DB, loudest - _LOUD_WITHIN_DB), since)

    def first_silence(self, at_least: int) -> int | None:
        """Where the first silence of that length after a sound begins."""
        ends = self._audible + self._frame
        gaps = np.append(self._audible[1:], self._length) - ends
        return next(map(int, ends[gaps >= at_least]), None)

    def best_pause(self, earliest: int) -> int:
        """The middle of the quietest stretch, or of the last among equals."""
        skipped = earliest // self._frame
        stretches = sliding_window_view(self._decibels[skipped:], _PAUSE_FRAMES).mean(axis=1)
        quietest = len(stretches) - 1 - int(stretches[::-1].argmin())
        return (skipped + quietest + _PAUSE_FRAMES // 2) * self._frame

    def _seconds_above(self, decibels: float, since: float) -> float:
        frames = self._decibels[round(since / _FRAME_SECONDS) :]
        return int((frames > decibels).sum()) * _FRAME_SECONDS
