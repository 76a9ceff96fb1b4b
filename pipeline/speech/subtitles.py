"""Segments as SRT, as WebVTT, or as lines with their times."""

import html
import re

from greenroom.pipeline.speech.transcript import Segment

VTT_HEADER = "WEBVTT\n\n"

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# SRT has no escapes, and its players act on <tags> and {\overrides}, so these become lookalikes.
_SRT_LOOKALIKES = str.maketrans("<>{}", "\uff1c\uff1e\uff5b\uff5d")


def srt_cue(segment: Segment, number: int) -> str:
    return f"{number}\n{_times(segment, ',')}\n{line(segment).translate(_SRT_LOOKALIKES)}\n\n"


def vtt_cue(segment: Segment) -> str:
    return f"{_times(segment, '.')}\n{html.escape(line(segment), quote=False)}\n\n"


def timed_line(segment: Segment) -> str:
    return f"[{_times(segment, '.')}] {line(segment)}"


def line(segment: Segment) -> str:
    """Its text on one line, since a blank one would end a cue."""
    return " ".join(_CONTROLS.sub(" ", segment.text).split())


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start)} --> {_clock(segment.end)}".replace(".", decimal_mark)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
