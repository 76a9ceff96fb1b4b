"""From a model's answer about a window to segments, and to the place where it left off."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from greenroom.pipeline.speech.transcript import Segment
from greenroom.pipeline.speech.windows import Window

# All in seconds.
_OVERSHOOT = 1.0  # a span that ends further past the window is a guess
_SHORTEST_WORD = 0.25
_OVERLOOKED_SPEECH = 1.5  # less could be the end of the last span, timed too early
_LEAST_PROGRESS = 0.5


@dataclass(frozen=True)
class Reading:
    segments: list[Segment]
    seconds: float  # how much of the window they account for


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
            return Reading([whole] if whole.text else [], window.seconds)

        segments = [self._segment(window, span) for span in spans]
        end = self._time(spans[-1][-1])
        if has_ended and len(rest) == 1:
            segments[-1] = replace(segments[-1], tokens=spans[-1] + rest)
            has_more = window.loudness.loud_seconds(since=end) >= _OVERLOOKED_SPEECH
        else:
            has_more = window.loudness.audible_seconds(since=end) >= _SHORTEST_WORD
        resume_at = min(max(end, _LEAST_PROGRESS), window.seconds)
        return Reading(segments, resume_at if has_more else window.seconds)

    def closed_spans(self, tokens: list[int]) -> list[int]:
        """The tokens up to the last end of a span."""
        _, rest = self._split(tokens, latest_end=math.inf)
        return tokens[: len(tokens) - len(rest)]

    def text(self, tokens: list[int]) -> str:
        return self.decode([token for token in tokens if token < self.first_timestamp])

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

    def _segment(self, window: Window, tokens: list[int]) -> Segment:
        first = self.first_timestamp
        start = self._time(tokens[0]) if tokens[0] >= first else 0
        end = self._time(tokens[-1]) if tokens[-1] >= first else window.seconds
        start, end = (round(window.start + min(time, window.seconds), 3) for time in (start, end))
        return Segment(start, end, self.text(tokens), tokens)

    def _time(self, timestamp: int) -> float:
        return (timestamp - self.first_timestamp) * self.seconds_per_timestamp
