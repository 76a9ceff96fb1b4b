"""The length that a file's header promises, which tells a file that was cut from a short one.

FFmpeg's own figure will not do: from the file's size it guesses one, or trims the header's.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import IO, Any, Literal

import av
from av.container import InputContainer
from av.stream import Stream

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.containers import (
    Medium,
    format_of,
    open_container,
    opened,
    played,
    watched,
)

# What programs that write to a pipe put in place of a length: about 2 or 4 GiB, or weeks.
_STAND_IN_BYTES = (range(0x7E00_0000, 0x8001_0000), range(0xFE00_0000, 0x1_0001_0000))
STAND_IN_SECONDS = 1000 * 3600

_UNDECLARED = {"ogg", "mpeg", "mpegts", "aac", "ac3", "eac3", "amr", "gif"}
# The last field before the samples is their size.
_DATA_SIZES: dict[str, tuple[bytes, Literal["little", "big"]]] = {
    "wav": (rb"data(.{4})\Z", "little"),
    "w64": (rb"data.{12}(.{8})\Z", "little"),
    "caf": (rb"data(.{8}).{4}\Z", "big"),
}
_IN_RF64 = b"\xff" * 4  # which has the size elsewhere
_MP3_FRAME_COUNT = rb"(?:(?:Xing|Info)\0{3}[\1\3\5\7\11\13\15\17]|VBRI\0\x01.{8})(.{4})"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_HEADER_BYTES = 2048
_SLACK_SECONDS = 0.25


@dataclass(frozen=True)
class Promise:
    seconds: float
    start: float = 0.0
    is_of_track: bool = False  # or else of the file's longest stream


def whole_packets(
    container: InputContainer, track: Stream, promise: Promise | None, name: str
) -> Iterator[Any]:
    """Of every stream, since the track may end before the rest. Too few of them are an error."""
    ends = [0.0] * len(container.streams)

    def check() -> None:
        if promise:
            end = ends[track.index] if promise.is_of_track else max(ends)
            if (held := max(0, end - promise.start)) < promise.seconds - _SLACK_SECONDS:
                lengths = f"it holds {held:.1f} s of the {promise.seconds:.1f} s that it declares"
                raise InputError(f"{name} is cut short: {lengths}")

    try:
        for packet in container.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (stamp + (packet.duration or 0)) * float(packet.time_base)
                ends[packet.stream_index] = max(ends[packet.stream_index], end)
            yield packet
    except IndexError:  # PyAV's, at the very end, if a broadcast has gained a stream midway
        pass
    except av.FFmpegError:
        check()
        raise
    check()


def promise_of(
    file: IO[bytes], name: str, medium: Medium = "audio", number: int | None = None
) -> Promise | None:
    with opened(file, name, medium) as container:
        kind = format_of(container)
        track = played(container, name, number) if medium == "audio" else watched(container, name)
        bytes_per_second = (track.bit_rate or 0) / 8
        if kind in _UNDECLARED or (kind in ("avi", "matroska") and _has_every_byte(kind, file)):
            return None
        if kind == "mov":
            return _of_mp4(container, track, file)
        if kind == "mp3":
            first = next(container.demux(track))
            count = re.search(_MP3_FRAME_COUNT, _before(first, file), re.DOTALL)
            seconds = int.from_bytes(count[1]) * _seconds(first.duration, track) if count else 0
        elif kind in _DATA_SIZES and track.codec_context.name.startswith("pcm_"):
            pattern, order = _DATA_SIZES[kind]
            size = re.search(pattern, _before(next(container.demux(track)), file), re.DOTALL)
            seconds = int.from_bytes(size[1], order) / bytes_per_second if size else 0
            seconds = _seconds_as_a_stream(file) if size and size[1] == _IN_RF64 else seconds
        else:
            seconds = _seconds_as_a_stream(file)
    is_stand_in = any(round(seconds * bytes_per_second) in sizes for sizes in _STAND_IN_BYTES)
    return Promise(seconds) if 0 < seconds < STAND_IN_SECONDS and not is_stand_in else None


def _of_mp4(container: InputContainer, track: Stream, file: IO[bytes]) -> Promise | None:
    if not track.frames:  # it is in fragments, and only some of its streams' lengths are stated
        streams = [*container.streams.audio, *container.streams.video]
        return Promise(min(_seconds(stream.duration, stream) for stream in streams))
    size = file.seek(0, os.SEEK_END)
    if all(entry.pos + entry.size <= size for entry in track.index_entries[-1:]):
        return None
    return Promise(_seconds(track.duration, track), _seconds(track.start_time, track), True)


def _seconds(ticks: int | None, stream: Stream) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _before(packet: "av.Packet[Any]", file: IO[bytes]) -> bytes:
    end = packet.pos or 0
    start = file.seek(max(0, end - _HEADER_BYTES))
    return file.read(end - start)


def _seconds_as_a_stream(file: IO[bytes]) -> float:
    """With no size to guess from, FFmpeg has only the header's word."""
    file.seek(0)
    try:
        with open_container(SimpleNamespace(read=file.read)) as container:
            longest = max((_seconds(s.duration, s) for s in container.streams), default=0)
            return longest or (container.duration or 0) / av.time_base
    except av.FFmpegError:  # it cannot be read without seeking
        return 0


def _has_every_byte(kind: str, file: IO[bytes]) -> bool:
    """A whole video can outlast its last packet, as when it ends on a still picture."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    if kind == "avi":
        return 8 + int.from_bytes(header[4:8], "little") == size
    if rest := header.partition(_MATROSKA_SEGMENT)[2]:
        width = 9 - rest[0].bit_length()  # the first set bit ends a prefix that tells it
        content = int.from_bytes(rest[:width]) & ~(1 << 7 * width)
        return len(header) - len(rest) + width + content <= size
    return False
