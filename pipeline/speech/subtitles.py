"""Segments as SRT, as WebVTT, or as lines with their times."""

import html
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Literal

from greenroom.pipeline.speech.transcript import Cue, Segment, Word

Subtitles = Literal["srt", "vtt"]

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# SRT has no escapes, and its players act on <tags> and {\overrides}, so these become lookalikes.
_SRT_LOOKALIKES = str.maketrans("<>{}", "\uff1c\uff1e\uff5b\uff5d")


def written(cues: Iterable[Cue], form: Subtitles) -> Iterator[str]:
    """The text of a file, a cue at a time."""
    if form == "vtt":
        yield "WEBVTT\n\n"
    for number, cue in enumerate(cues, 1):
        if form == "srt":
            yield f"{number}\n{_times(cue, ',')}\n{cue.text.translate(_SRT_LOOKALIKES)}\n\n"
        else:
            yield f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n"


def cues_of(segments: Iterable[Segment]) -> Iterator[Cue]:
    """In the order of their starts. Those of split channels take turns, so they come at the end."""
    waiting: list[Cue] = []
    for segment in segments:
        if segment.channel:
            waiting += segment.cues or ()
        else:
            yield from segment.cues or ()
    yield from sorted(waiting, key=attrgetter("start"))


def label(channel: int | None) -> str:
    return f"[{channel}] " if channel else ""


def text_lines(segment: Segment, *, is_timed: bool) -> Iterator[str]:
    """One for the segment, or a timed one for each word if it has those."""
    who = label(segment.channel)
    for word in segment.words or ():
        yield f"[{_times(word, '.')}] {who}{line(word.word)}\n"
    if not segment.words:
        yield f"[{_times(segment, '.')}] " * is_timed + f"{who}{line(segment.text)}\n"


def line(text: str) -> str:
    """On one line, since a blank one would end a cue."""
    return " ".join(_CONTROLS.sub(" ", text).split())


def _times(span: Cue | Segment | Word, decimal_mark: str) -> str:
    return f"{_clock(span.start)} --> {_clock(span.end)}".replace(".", decimal_mark)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
