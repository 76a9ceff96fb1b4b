"""Giving a window's segments their words and their cues."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from greenroom.pipeline.speech import cues, subtitles
from greenroom.pipeline.speech.drafts import Draft
from greenroom.pipeline.speech.options import SpeechOptions
from greenroom.pipeline.speech.segments import Reading
from greenroom.pipeline.speech.transcript import Segment, Word
from greenroom.pipeline.speech.voice import Stretch
from greenroom.pipeline.speech.windows import Window
from greenroom.pipeline.speech.words import TimedToken, evenly_timed, words_of

# All in seconds.
_EARLINESS = 0.15  # by which attention runs ahead of the voice
_LATENESS = 0.4  # and by which it may miss the first word after a pause
_LEAD_IN = 0.1  # the detector is about so late to notice a voice
_SHORTEST_PAUSE = 0.15  # less may lie inside a word
_SHORTEST_WORD = 0.02  # so that no cue is empty


@dataclass(frozen=True)
class Timer:
    spelling: Callable[[int], bytes]  # nothing for a token that is no text
    seconds_per_frame: float

    def timed(
        self, reading: Reading, draft: Draft, window: Window, options: SpeechOptions
    ) -> Reading:
        segments = reading.segments
        until = reading.unheard[0].start if reading.unheard else window.end
        words = list(self._words(segments, draft, window.start, until))
        if options.word_timestamps:
            segments = list(map(_with_words, segments, words))
        if options.subtitles:
            segments = _with_cues(segments, words, window, until)
        return replace(reading, segments=segments)

    def _words(
        self, segments: list[Segment], draft: Draft, start: float, until: float
    ) -> Iterator[list[Word]]:
        """Of each segment. Together they have the draft's first tokens."""
        if draft.token_ends is None:
            for segment in segments:
                own = list(map(self.spelling, segment.tokens))
                yield words_of(evenly_timed(own, segment.start, segment.end))
        elif segments:
            # The alignment begins with the window, however late the voice does.
            times = [start + frame * self.seconds_per_frame for frame in (0, *draft.token_ends)]
            times = [round(min(max(time, segments[0].start), until), 3) for time in times]
            spellings, chances = (
                list(map(self.spelling, draft.tokens)),
                map(math.exp, draft.logprobs),
            )
            tokens = map(TimedToken, spellings, times, times[1:], chances)
            yield from (words_of(islice(tokens, len(segment.tokens))) for segment in segments)


def _with_words(segment: Segment, words: list[Word]) -> Segment:
    start, end = (words[0].start, words[-1].end) if words else (segment.start, segment.end)
    return replace(segment, start=start, end=end, words=words)


def _with_cues(
    segments: list[Segment], words: list[list[Word]], window: Window, until: float
) -> list[Segment]:
    speech = _speech_in(window)
    voiced = [_voiced(word, speech) for own in words for word in own]
    shown = _one_after_another(voiced, window.start, until)
    captioned = []
    for segment, count in zip(segments, map(len, words), strict=True):
        own, shown = shown[:count], shown[count:]
        made = cues.cut(own, shown[0].start if shown else until, subtitles.label(segment.channel))
        captioned.append(replace(segment, cues=made))
    return captioned


def _speech_in(window: Window) -> list[Stretch]:
    """From pause to pause, on the recording's clock."""
    speech: list[Stretch] = []
    for stretch in window.voice.stretches:
        start, end = (window.start + time for time in stretch)
        goes_on = speech and start - speech[-1].end < _SHORTEST_PAUSE
        speech.append(Stretch(speech.pop().start if goes_on else start, end))
    return speech


def _voiced(word: Word, speech: list[Stretch]) -> Word:
    """Without the pause beside it. An alignment has no gaps, so it gives each to some word."""
    heard = Stretch(word.start + _EARLINESS, word.end + _EARLINESS)
    own = max(speech, key=heard.overlap)
    if not heard.overlap(own):
        return word
    start = own.start - _LEAD_IN if word.start < own.start + _LATENESS else word.start
    return replace(word, start=start, end=max(start, min(word.end, own.end)))


def _one_after_another(words: list[Word], start: float, end: float) -> list[Word]:
    """Each lasts a moment at least, even where the model has made up more than could be said."""
    least = min(_SHORTEST_WORD, (end - start) / (len(words) or 1))
    spread: list[Word] = []
    for number, word in enumerate(words):
        latest = end - least * (len(words) - number)
        begins = min(max(word.start, spread[-1].end if spread else start), latest)
        ends = min(max(word.end, begins + least), latest + least)
        spread.append(replace(word, start=begins, end=ends))
    return spread
