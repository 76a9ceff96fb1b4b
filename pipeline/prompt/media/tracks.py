"""Reading the sound of a file with FFmpeg, as a player plays it. This runs in isolation."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from typing import IO, Any, cast

import av
from av.container import InputContainer

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.clock import Clock
from greenroom.pipeline.prompt.media.containers import opened, played
from greenroom.pipeline.prompt.media.lengths import STAND_IN_SECONDS, Promise, promise_of
from greenroom.pipeline.prompt.media.samples import resampled, silence
from greenroom.pipeline.prompt.media.sounds import checked_rate

_SLACK_SECONDS = 0.25
_FEW_PACKETS, _MAX_SKIPPED_SHARE = 8, 0.1


def stated_seconds(file: IO[bytes], name: str) -> Iterator[float | None]:
    with opened(file, name) as container:
        played(container, name)
        seconds = (container.duration or 0) / av.time_base
        yield seconds if 0 < seconds < STAND_IN_SECONDS else None


def decoded(file: IO[bytes], name: str, rate: int) -> Iterator[Array | str]:
    """Blocks of samples, and then what to warn of."""
    promise = promise_of(file, name)
    with opened(file, name) as container:
        track = _Track(container, promise, name)
        for is_pause, run in groupby(track.timed(), lambda item: isinstance(item, float)):
            if is_pause:
                yield from silence(sum(cast(Iterator[float], run)), rate)
            else:
                yield from resampled(cast(Iterator[av.AudioFrame], run), rate)
        if track.skipped:
            yield f"skipped {track.skipped} damaged packets"
        if track.clock.has_ignored_a_jump:
            yield "its timestamps jump further than can be believed, so times may be off"


class _Track:
    def __init__(self, container: InputContainer, promise: Promise | None, name: str) -> None:
        self._container = container
        self._name = name
        self._stream = played(container, name)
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
        for packet in self._packets():
            self.clock.watch(packet)
            if packet.stream is self._stream:
                count += 1
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:  # players skip these too; MP3s often end in one
                    self.skipped += 1
        if self.skipped > max(_FEW_PACKETS, count * _MAX_SKIPPED_SHARE):
            cause = f"{self.skipped:,} of its {count:,} packets cannot be decoded"
            raise InputError(f"{self._name} is damaged: {cause}")

    def _packets(self) -> Iterator[Any]:
        """Of every stream, since the sound may end before the rest."""
        ends = [0.0] * len(self._container.streams)
        try:
            for packet in self._container.demux():
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = (stamp + (packet.duration or 0)) * float(packet.time_base)
                    ends[packet.stream_index] = max(ends[packet.stream_index], end)
                yield packet
        except IndexError:  # PyAV's, at the very end, if a broadcast has gained a stream midway
            pass
        except av.FFmpegError:
            self._check_whole(ends)
            raise
        self._check_whole(ends)

    def _check_whole(self, ends: list[float]) -> None:
        if promise := self._promise:
            end = ends[self._stream.index] if promise.is_of_track else max(ends)
            if (held := max(0, end - promise.start)) < promise.seconds - _SLACK_SECONDS:
                lengths = f"it holds {held:.1f} s of the {promise.seconds:.1f} s that it declares"
                raise InputError(f"{self._name} is cut short: {lengths}")
