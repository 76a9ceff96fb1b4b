"""From a model's answer about a window to segments, and to the place where it left off."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from greenroom.pipeline.speech.transcript import Segment
from greenroom.pipeline.speech.voice import Stretch, Voice
from greenroom.pipeline.speech.windows import Window

# All in seconds.
_OVERSHOOT = 1.0  # a span that ends further past the window is a guess
_SHORTEST_WORD = 0.25
_OVERLOOKED_SPEECH = 1.5  # less could be the end of the last span, timed too early
_SENTENCE_GAP = 0.4
_LEAST_PROGRESS = 0.5
_TIMING_ERROR = 0.5  # by which a timestamp commonly misses its pause
_EARLY, _LATE = 0.2, 0.5  # a segment may begin and end this far outside its speech


@dataclass(frozen=True)
class Reading:
    segments: list[Segment]
    unheard: Sequence[Window] = ()  # the parts of the window that come after them


@dataclass(frozen=True)
class Segmenter:
    """An answer with timestamps is spans of `start text end`; one without is only text."""

    first_timestamp: int
    seconds_per_timestamp: float
    decode: Callable[[list[int]], str]

    def read(self, window: Window, tokens: list[int], *, has_ended: bool) -> Reading:
        spans, rest = self._split(tokens, latest_end=window.seconds + _OVERSHOOT)
        if not spans:
            whole = self._segment(window, rest)
            return Reading([whole] if whole.text else [])

        segments = [self._segment(window, span) for span in spans]
        if pause := self._pause_before_skipped(window.voice, spans):
            start = _in_pause(window.voice, self._time(spans[-2][-1]))
            return Reading(segments[:-1], window.split(start)[1].parts(pause.middle - start))
        if is_complete := has_ended and len(rest) == 1:
            segments[-1] = replace(segments[-1], tokens=spans[-1] + rest)
        end = _in_pause(window.voice, self._time(spans[-1][-1]))
        _, unheard = window.split(max(end, _LEAST_PROGRESS))
        speech = unheard.voice.seconds_within(Stretch(0, unheard.seconds))
        has_more = speech >= (_OVERLOOKED_SPEECH if is_complete else _SHORTEST_WORD)
        return Reading(segments, [unheard.without_lead()] if has_more else [])

    def closed_spans(self, tokens: list[int]) -> list[int]:
        """The tokens up to the last end of a span."""
        _, rest = self._split(tokens, latest_end=math.inf)
        return tokens[: len(tokens) - len(rest)]

    def text(self, tokens: list[int]) -> str:
        return self.decode([token for token in tokens if token < self.first_timestamp])

    def timestamp(self, seconds: float) -> int:
        return self.first_timestamp + round(seconds / self.seconds_per_timestamp)

    def _split(self, tokens: list[int], latest_end: float) -> tuple[list[list[int]], list[int]]:
        """The finished spans, and the tokens after them."""
        spans, start = [], 0
        if tokens[0] < self.first_timestamp:
            return [], tokens
        for index, token in enumerate(tokens):
            if index > start and token >= self.first_timestamp:
                if self._time(token) > latest_end:
                    break
                spans.append(tokens[start : index + 1])
                start = index + 1
        return spans, tokens[start:]

    def _pause_before_skipped(self, voice: Voice, spans: list[list[int]]) -> Stretch | None:
        """A model may leave out a last sentence, and stretch the one before over it.

        The last span then holds far more speech than its tokens take at the pace of the others.
        """
        *others, last = spans
        if not (tokens := sum(len(span) - 2 for span in others)):
            return None
        start, end = self._time(last[0]), self._time(last[-1])
        expected = voice.seconds_within(Stretch(0, start)) / tokens * (len(last) - 2)
        surplus = voice.seconds_within(Stretch(start, end)) - expected
        if surplus < max(_OVERLOOKED_SPEECH, expected / 2):
            return None
        inside = Stretch(start + _TIMING_ERROR, end - _OVERLOOKED_SPEECH)
        pauses = [p for p in voice.pauses if inside.start < p.start and p.end < inside.end]
        longest = max(pauses, key=lambda pause: pause.seconds, default=None)
        return longest if longest and longest.seconds >= _SENTENCE_GAP else None

    def _segment(self, window: Window, tokens: list[int]) -> Segment:
        first = self.first_timestamp
        start = self._time(tokens[0]) if tokens[0] >= first else 0
        end = self._time(tokens[-1]) if tokens[-1] >= first else window.seconds
        span = _around_speech(window.voice, Stretch(start, end))
        start, end = (round(window.start + min(time, window.seconds), 3) for time in span)
        return Segment(start, end, self.text(tokens), tokens)

    def _time(self, timestamp: int) -> float:
        return (timestamp - self.first_timestamp) * self.seconds_per_timestamp


def _in_pause(voice: Voice, time: float) -> float:
    """The nearest moment of a pause, if one is near. Inside a word, a cut would double it."""
    moments = (min(max(time, pause.start), pause.end) for pause in voice.pauses)
    nearest = min(moments, key=lambda moment: abs(moment - time), default=time)
    return nearest if abs(nearest - time) <= _TIMING_ERROR else time


def _around_speech(voice: Voice, span: Stretch) -> Stretch:
    """A model counts the music or the pause before its words as part of them."""
    own = [s for s in voice.stretches if s.overlap(span) > min(_TIMING_ERROR, s.seconds / 2)]
    if not own:
        return span
    return Stretch(max(span.start, own[0].start - _EARLY), min(span.end, own[-1].end + _LATE))
