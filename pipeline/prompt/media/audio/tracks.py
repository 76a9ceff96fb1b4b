"""Reading the sound of a file with FFmpeg, as a player plays it. This runs in isolation."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from typing import IO, cast

import av
from av.container import InputContainer

from greenroom.kernels.arrays import Array
from greenroom.pipeline.prompt.media.audio.clock import Clock
from greenroom.pipeline.prompt.media.audio.samples import resampled, silence
from greenroom.pipeline.prompt.media.audio.source import checked_rate
from greenroom.pipeline.prompt.media.containers import check_damage, opened, played
from greenroom.pipeline.prompt.media.lengths import (
    STAND_IN_SECONDS,
    Promise,
    promise_of,
    whole_packets,
)


def stated(file: IO[bytes], name: str, number: int | None) -> Iterator[tuple[float | None, int]]:
    """Its length in seconds, and the track's count of channels."""
    with opened(file, name) as container:
        channels = played(container, name, number).channels
        seconds = (container.duration or 0) / av.time_base
        yield seconds if 0 < seconds < STAND_IN_SECONDS else None, channels


def decoded(
    file: IO[bytes], name: str, rate: int, number: int | None, channel: int | None
) -> Iterator[Array | str]:
    """Blocks of samples, and then what to warn of."""
    promise = promise_of(file, name, "audio", number)
    with opened(file, name) as container:
        track = _Track(container, played(container, name, number), promise, name)
        for is_pause, run in groupby(track.timed(), lambda item: isinstance(item, float)):
            if is_pause:
                yield from silence(sum(cast(Iterator[float], run)), rate)
            else:
                yield from resampled(cast(Iterator[av.AudioFrame], run), rate, channel)
        if track.skipped:
            yield f"skipped {track.skipped} damaged packets"
        if track.clock.has_ignored_a_jump:
            yield "its timestamps jump further than can be believed, so times may be off"


class _Track:
    def __init__(
        self, container: InputContainer, stream: av.AudioStream, promise: Promise | None, name: str
    ) -> None:
        self._container = container
        self._name = name
        self._stream = stream
        self._promise = promise
        self.clock = Clock(container)
        self.skipped = 0

    def timed(self) -> Iterator[av.AudioFrame | float]:
        """Frames, and the seconds of each pause between them."""
        for frame, following in pairwise(chain(self._frames(), [None])):
            assert frame
            checked_rate(frame.rate, self._name)
            if pause := self.clock.pause_before(frame, following):
                yield pause
            yield frame

    def _frames(self) -> Iterator[av.AudioFrame]:
        count = 0
        for packet in whole_packets(self._container, self._stream, self._promise, self._name):
            self.clock.watch(packet)
            if packet.stream is self._stream:
                count += 1
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:  # players skip these too; MP3s often end in one
                    self.skipped += 1
        check_damage(self.skipped, count, self._name)
