"""Cutting a recording of any length into windows of speech, each of which can be heard alone."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.speech.loudness import Loudness
from greenroom.pipeline.speech.voice import FRAME_SECONDS, Detector, Stretch, Voice

# All in seconds.
_SKIPPED_LEAD = 1.0  # a model's first timestamp can be no later than this
_LONG_PAUSE = 4.0  # models make up words for one, or stop listening at it
_MARGIN = 0.4  # kept around speech, whose soft edges the detector may miss
_LAG = 0.1  # with which it notices a pause
_WORD_GAP = 0.15  # a shorter pause may lie inside a word
_SPEAKER_GAP = 2.0  # a longer pause is no better a place to cut
_WORTH_A_DOUBLING = 3.0  # a pause this much later is as good as one that is twice as long
_SHORTEST_HALF = 2.0

_DETECTED_FRAMES = 1000  # at a time


@dataclass(frozen=True)
class Window:
    start: float
    samples: Array
    rate: int
    voice: Voice
    is_whole: bool = False  # it is all of the recording, untrimmed

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"window:" + self.samples.tobytes()).digest()

    @cached_property
    def loudness(self) -> Loudness:
        return Loudness(self.samples, self.rate)

    def split(self, seconds: float) -> tuple["Window", "Window"]:
        """At the nearest frame of the detector."""
        frames = round(seconds / FRAME_SECONDS)
        at = min(_samples_in(frames, self.rate), len(self.samples))
        before, after = map(Voice, np.split(self.voice.chances, [frames]))
        return (
            Window(self.start, self.samples[:at], self.rate, before),
            Window(self.start + at / self.rate, self.samples[at:], self.rate, after),
        )

    def best_cut(self, latest: float) -> float:
        """In a long pause, so that no word is cut, and a late one, so that windows are few."""

        def merit(pause: Stretch) -> float:
            return math.log2(min(pause.seconds, _SPEAKER_GAP)) + pause.start / _WORTH_A_DOUBLING

        head, _ = self.split(latest)
        late = [p for p in head.voice.pauses if p.start > latest / 2 and p.seconds >= _WORD_GAP]
        if not late:
            return head.loudness.quietest(latest / 2, latest)
        start, end = max(late, key=merit)
        return head.loudness.quietest(start - _LAG, min(end, start + _MARGIN + _LAG))

    def halves(self) -> list["Window"]:
        """Empty if it is too short to be divided."""
        if self.seconds < 2 * _SHORTEST_HALF:
            return []
        return self.parts(self.best_cut(self.seconds * 2 / 3))

    def parts(self, cut: float) -> list["Window"]:
        """The speech before and after so many seconds."""
        return [part.without_lead() for part in self.split(cut) if part.voice.stretches]

    @property
    def lead(self) -> float:
        """What can be left out before its first speech. Without any, some may begin at its end."""
        onset = self.voice.stretches[0].start if self.voice.stretches else self.seconds
        return onset - _MARGIN if onset >= _SKIPPED_LEAD else 0

    def without_lead(self) -> "Window":
        return self.split(self.lead)[1]


class Windows:
    """A window begins near speech and ends in a pause. About two of them are held at a time.

    A long stretch without speech comes as windows too, which only mark the progress.
    With `keep_whole`, a recording that fits into one window is left as it is.
    """

    def __init__(
        self, blocks: Iterator[Array], rate: int, capacity: int, *, keep_whole: bool = False
    ) -> None:
        self._pieces = _regrouped(blocks, _samples_in(_DETECTED_FRAMES, rate))
        self._detector = Detector(rate)
        self._capacity = capacity
        self._keep_whole = keep_whole
        nothing = np.empty(0, np.float32)
        self._ahead = Window(0, nothing, rate, Voice(nothing))

    @property
    def seconds_read(self) -> float:
        return self._ahead.end

    def __iter__(self) -> Iterator[Window]:
        while True:
            is_last, ahead = self._read_ahead(), self._ahead
            if is_last and not ahead.voice.stretches:
                return
            if is_last and self._keep_whole and not ahead.start:
                yield replace(ahead, is_whole=True)
                return
            window, self._ahead = ahead.split(ahead.lead or self._end_of_next(is_last))
            if window.voice.stretches or not ahead.voice.stretches:
                yield window

    def _end_of_next(self, is_last: bool) -> float:
        ahead = self._ahead
        latest = self._capacity / ahead.rate // FRAME_SECONDS * FRAME_SECONDS
        for pause in ahead.voice.pauses:
            if pause.seconds >= _LONG_PAUSE and pause.start < latest:
                return min(pause.start + _MARGIN, latest)
        return ahead.seconds + FRAME_SECONDS if is_last else ahead.best_cut(latest)

    def _read_ahead(self) -> bool:
        """Until there is more than a window's worth. Returns whether the recording ended first."""
        while len(self._ahead.samples) <= self._capacity:
            if (piece := next(self._pieces, None)) is None:
                return True
            samples = np.concatenate([self._ahead.samples, piece])
            chances = np.concatenate([self._ahead.voice.chances, self._detector.chances(piece)])
            self._ahead = replace(self._ahead, samples=samples, voice=Voice(chances))
        return False


def _samples_in(frames: int, rate: int) -> int:
    return round(frames * FRAME_SECONDS * rate)


def _regrouped(blocks: Iterator[Array], size: int) -> Iterator[Array]:
    """The same samples in pieces of one size, and then the rest."""
    held: list[Array] = []
    count = 0
    for block in blocks:
        held.append(block)
        if (count := count + len(block)) >= size:
            *pieces, rest = np.split(np.concatenate(held), range(size, count + 1, size))
            yield from pieces
            held, count = [rest], len(rest)
    if count:
        yield np.concatenate(held)
