"""Cutting a recording of any length into windows, while holding little more than one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.speech.silence import Loudness

# All in seconds.
_SKIPPED_LEAD = 1.0  # a model's first timestamp can be no later than this
_LONG_SILENCE = 2.0  # models make up words for one, or stop listening at it
_MARGIN = 0.2  # of silence, kept around speech
_SHORTEST_HALF = 2.0


@dataclass(frozen=True)
class Window:
    start: float
    samples: Array
    rate: int
    is_whole: bool = False  # it is all of the recording, untrimmed

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @cached_property
    def loudness(self) -> Loudness:
        return Loudness(self.samples, self.rate)


class Windows:
    """A window begins near a sound and ends in a pause, so that no word is cut in two.

    With `keep_whole`, a recording that fits into one window is left as it is.
    """

    def __init__(
        self, blocks: Iterator[Array], rate: int, capacity: int, *, keep_whole: bool = False
    ) -> None:
        self._blocks = blocks
        self._rate = rate
        self._capacity = self._limit = capacity
        self._keep_whole = keep_whole
        self._ahead: Array = np.empty(0, np.float32)
        self._behind = 0

    @property
    def position(self) -> float:
        return self._behind / self._rate

    def peek(self) -> Window | None:
        """The next window with a sound in it, if there is one."""
        margin = self._count(_MARGIN)
        while (samples := self._read_ahead()).size:
            loudness, is_last = Loudness(samples, self._rate), len(samples) == len(self._ahead)
            if is_last and loudness.first_sound == len(samples):
                self._drop(len(samples))
            elif is_last and self._keep_whole and not self._behind:
                return Window(0.0, samples, self._rate, is_whole=True)
            elif loudness.first_sound >= self._count(_SKIPPED_LEAD):
                self._drop(loudness.first_sound - margin)
            else:
                if silence := loudness.first_silence(self._count(_LONG_SILENCE)):
                    samples = samples[: silence + margin]
                elif not is_last:
                    samples = samples[: loudness.best_pause(len(samples) // 2)]
                return Window(self.position, samples, self._rate)
        return None

    def advance(self, seconds: float) -> None:
        """What lies beyond, of the last window too, comes again in the next."""
        self._drop(self._count(seconds))
        self._limit = min(2 * self._limit, self._capacity)

    def halve(self, window: Window) -> bool:
        """Offer only the first part of this window next. False if it is too short for that."""
        if window.seconds < 2 * _SHORTEST_HALF:
            return False
        self._limit = len(window.samples) // 2
        return True

    def _count(self, seconds: float) -> int:
        return round(seconds * self._rate)

    def _drop(self, count: int) -> None:
        self._ahead = self._ahead[count:]
        self._behind += count

    def _read_ahead(self) -> Array:
        """It reads past the limit, to learn whether the recording ends there."""
        blocks, count = [self._ahead], len(self._ahead)
        while count <= self._limit and (block := next(self._blocks, None)) is not None:
            blocks.append(block)
            count += len(block)
        self._ahead = np.concatenate(blocks)
        return self._ahead[: self._limit]
