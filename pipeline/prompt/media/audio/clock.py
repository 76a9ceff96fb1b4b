"""Keeping a track in step with its file's timestamps, as far as they can be believed."""

import math
from typing import Any

import av
from av.container import InputContainer

from greenroom.pipeline.prompt.media.containers import BROADCASTS, format_of
from greenroom.pipeline.prompt.media.recordings import SPLICE_SECONDS

MAX_BLIND_SILENCE = 3600.0  # seconds in a file, beyond those in which its picture goes on

_JITTER = 0.1  # more than timestamps are rounded by, and than most encoders' delay
# The others' timestamps are only FFmpeg's count of their samples.
_TIMED = {"mov", "matroska", "asf", "avi", "flv", "flac", "mpeg", "mpegts"}


class Clock:
    """It only ever adds silence: a frame that claims to be early is heard all the same."""

    def __init__(self, container: InputContainer) -> None:
        kind = format_of(container)
        self.has_ignored_a_jump = False
        self._picture = next(iter(container.streams.video), None)
        self._is_timed = kind in _TIMED or (kind == "ogg" and self._picture is not None)
        self._is_broadcast = kind in BROADCASTS
        self._origin = (container.start_time or 0) / av.time_base
        length = None if self._is_broadcast else container.duration
        self._end = self._origin + length / av.time_base if length else math.inf
        self._heard = self._shown = 0.0  # seconds
        self._last_shown = self._origin
        self._blind_silence = 0.0

    def watch(self, packet: "av.Packet[Any]") -> None:
        """A picture that goes on through a gap in the sound shows that the gap is real."""
        if packet.stream is self._picture and packet.dts is not None and packet.time_base:
            time = float(packet.dts * packet.time_base)
            if abs(step := time - self._last_shown) <= SPLICE_SECONDS:
                self._shown += step
            self._last_shown = time

    def pause_before(self, frame: av.AudioFrame, following: av.AudioFrame | None) -> float:
        pause = 0.0
        if self._is_timed and frame.time is not None:
            time = frame.time
            if following and following.time is not None and following.time < time:
                time = self._origin + self._heard  # alone in its jump, or last before a splice
            pause = self._believed(time)
        self._heard += pause + frame.samples / frame.rate
        return pause

    def _believed(self, time: float) -> float:
        gap = time - self._origin - self._heard
        if gap > _JITTER and self._heard + gap <= self._shown + SPLICE_SECONDS:
            return gap
        if self._is_broadcast and abs(gap) > SPLICE_SECONDS:
            self._origin += gap
            return 0.0
        if gap <= _JITTER:
            return 0.0
        if time > self._end + SPLICE_SECONDS or self._blind_silence + gap > MAX_BLIND_SILENCE:
            self.has_ignored_a_jump = True
            return 0.0
        self._blind_silence += gap
        return gap
