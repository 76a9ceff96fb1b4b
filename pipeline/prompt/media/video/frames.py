"""Reading chosen frames of a file with FFmpeg. This runs in isolation."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, count, islice
from typing import IO, Any

import av
import numpy as np
from PIL import Image

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.containers import (
    BROADCASTS,
    check_damage,
    format_of,
    opened,
    watched,
)
from greenroom.pipeline.prompt.media.lengths import promise_of, whole_packets
from greenroom.pipeline.prompt.media.video.screen import Screen
from greenroom.pipeline.prompt.media.video.source import MAX_FRAME_PIXELS, MAX_FRAMES, check_frame
from greenroom.pipeline.prompt.media.video.timeline import PACKET, Timeline

_PACKETS_AT_ONCE = 4096
_THREADS = 4
_INDEXED = {"mov", "matroska"}  # in the others a seek is a guess, so packets are read and dropped


def surveyed(file: IO[bytes], name: str) -> Iterator[tuple[Timeline, tuple[int, int]] | None]:
    """Signs of life, and at last the timeline and the size of a frame."""
    promise = promise_of(file, name, "video")
    with opened(file, name, "video") as container:
        stream = watched(container, name)
        check_frame((stream.width, stream.height), name)
        records = _records(whole_packets(container, stream, promise, name), stream)
        blocks: list[Any] = []
        while len(block := np.fromiter(islice(records, _PACKETS_AT_ONCE), PACKET)):
            blocks.append(block)
            if sum(map(len, blocks)) > MAX_FRAMES:
                raise InputError(f"{name} has more than the limit of {MAX_FRAMES:,} frames")
            yield None
        rates = [rate for rate in (stream.average_rate, stream.guessed_rate) if rate]
        is_broadcast = format_of(container) in BROADCASTS
    if not (blocks and (line := Timeline.of(np.hstack(blocks), rates, is_broadcast=is_broadcast))):
        raise InputError(f"{name} has no frames")
    with closing(_Player(file, name, line, line.packets_of([0]))) as player:
        yield line, player.screen.size_of(next(player.frames()))


def decoded(
    file: IO[bytes], name: str, timeline: Timeline, frames: list[int]
) -> Iterator[Image.Image | str]:
    """Those frames, which must be in order. Before the last comes what to warn of."""
    with closing(_Player(file, name, timeline, timeline.packets_of(frames))) as player:
        for number, frame in enumerate(player.frames(), 1):
            if number == len(frames) and player.damaged:
                check_damage(player.damaged, player.fed, name)
                yield f"passed over {player.damaged} damaged packets"
            yield player.screen.show(frame)


def _own(packets: Iterable[Any], stream: av.VideoStream) -> Iterator[Any]:
    return (packet for packet in packets if packet.stream is stream and packet.size)


def _records(packets: Iterable[Any], stream: av.VideoStream) -> Iterator[tuple[Any, ...]]:
    """A packet without a time follows the one before."""
    tick, end = float(stream.time_base or 0), 0
    for packet in _own(packets, stream):
        pts = next(stamp for stamp in (packet.pts, packet.dts, end) if stamp is not None)
        dts, duration = pts if packet.dts is None else packet.dts, packet.duration or 0
        end, flags = pts + duration, (packet.is_keyframe, packet.is_discard)
        yield pts * tick, dts * tick, duration * tick, packet.pos or -1, *flags


class _Player:
    """Decodes from the key frame before each wanted packet, and no further than that packet."""

    def __init__(self, file: IO[bytes], name: str, timeline: Timeline, wanted: list[int]) -> None:
        self._file, self._name, self._timeline, self._wanted = file, name, timeline, wanted
        self._open()
        self.screen = Screen(self._stream)
        self.fed = self.damaged = 0
        self._seeks = format_of(self._container) in _INDEXED
        self._ready: deque[av.VideoFrame] = deque()  # each with its rank for a `pts`
        # AVI and its kin may time packets in the file's order, though frames come out in another.
        self._counts = self._codec.has_b_frames and bool((np.diff(timeline.ranks) > 0).all())
        self._counter = count()

    def close(self) -> None:
        self._container.close()

    def frames(self) -> Iterator[av.VideoFrame]:
        """For one that cannot be decoded, the next that can, or else the last."""
        frame = None
        for packet in self._wanted:
            if (key := self._timeline.key_for(packet)) > self._next:
                self._jump_to(key)
            while frame is None or frame.pts < self._timeline.ranks[packet]:
                if self._ready:
                    frame = self._ready.popleft()
                elif not self._feed():
                    break
            if frame is None:
                raise InputError(f"{self._name} is damaged: none of its frames can be decoded")
            yield frame

    def _open(self) -> None:
        self._container = opened(self._file, self._name, "video")
        self._stream = watched(self._container, self._name)
        self._packets = _own(self._container.demux(self._stream), self._stream)
        self._next = 0  # the number of the packet that comes next
        self._codec = codec = self._stream.codec_context
        codec.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # with room for its padding
        codec.thread_type, codec.thread_count = "AUTO", _THREADS
        codec.open()

    def _jump_to(self, key: int) -> None:
        if self._seeks and not self._seek(key):
            self._seeks = False
            self.close()
            self._open()
        deque(islice(self._packets, key - self._next), 0)
        self._next, self._counter = key, count(key)
        self._codec.flush_buffers()
        self._ready.clear()

    def _seek(self, key: int) -> bool:
        record, stream = self._timeline.packets[key], self._stream
        with suppress(av.FFmpegError):
            self._container.seek(round(record["shown_at"] / (stream.time_base or 1)), stream=stream)
            packets = _own(self._container.demux(stream), stream)
            first = next((packet for packet in packets if packet.pos >= record["place"]), None)
            if first and first.pos == record["place"]:
                self._packets, self._next = chain([first], packets), key
                return True
        return False

    def _feed(self) -> bool:
        """One more packet, or the end of them. False once that too has been given."""
        ranks = self._timeline.ranks
        if self._next > len(ranks):
            return False
        packet = next(self._packets, None) if self._next < len(ranks) else None
        if packet:
            packet.pts = int(ranks[self._next])
            if self._codec.name == "h264" and not self._counts:  # it tells what nothing refers to
                self._codec.skip_frame = "DEFAULT" if self._next in self._wanted else "NONREF"
        elif self._next < len(ranks):
            raise InputError(f"{self._name} changed while it was read")
        self._next += 1
        self.fed += 1
        try:
            for frame in self._codec.decode(packet):
                counted = next(self._counter)
                frame.pts = counted if self._counts or frame.pts is None else frame.pts
                self._ready.append(frame)
        except av.FFmpegError:
            self.damaged += 1
        return True
