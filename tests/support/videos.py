"""Videos whose sound is placed on their clock as a test likes."""

import io
from types import SimpleNamespace

import av
import numpy as np

from support.recordings import RATE

_FPS = 25
_CODECS = {
    "wav": ("pcm_s16le", None),
    "w64": ("pcm_s16le", None),
    "caf": ("pcm_s16le", None),
    "aiff": ("pcm_s16be", None),
    "flac": ("flac", None),
    "mp3": ("mp3", None),
    "ogg": ("libopus", None),
    "matroska": ("aac", "mpeg4"),
    "webm": ("libopus", "libvpx"),
    "mp4": ("aac", "mpeg4"),
    "avi": ("mp3", "mpeg4"),
    "flv": ("aac", "flv"),
    "asf": ("mp2", "wmv2"),
    "mpegts": ("aac", "mpeg2video"),
}


def film(folder, kind, *tracks, picture=0, start=0, piped=False, marks=(), **options):
    """The bytes of a file. Each track is {second: samples}; `marks` are their dispositions."""
    codec, video_codec = _CODECS[kind]
    pipe, path = io.BytesIO(), folder / "film"
    target = SimpleNamespace(write=pipe.write) if piped else str(path)
    with av.open(target, "w", format=kind, container_options=options) as container:
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        for stream, mark in zip(streams, marks, strict=False):
            stream.disposition = mark
        packets = _picture(container, video_codec, picture, start) if picture else []
        container.start_encoding()  # or FLAC's header would know the length, even in a pipe
        for stream, parts in zip(streams, tracks, strict=True):
            packets += _sound(stream, parts, start)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return pipe.getvalue() if piped else path.read_bytes()


def _picture(container, codec, seconds, start):
    stream = container.add_stream(codec, rate=_FPS, width=16, height=16)
    frame = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), format="yuv420p")
    packets = []
    for frame.pts in range(start * _FPS, (start + seconds) * _FPS):
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def _sound(stream, parts, start):
    frame = av.AudioFrame.from_ndarray(np.hstack([*parts.values()])[None], "fltp", "mono")
    frame.sample_rate, frame.pts = RATE, 0
    packets = [*stream.encode(frame), *stream.encode(None)]
    joints = np.cumsum([0, *map(len, parts.values())])[:-1] / RATE
    for packet in packets:
        part = max(0, np.searchsorted(joints, float(packet.pts * packet.time_base), "right") - 1)
        shift = round((start + [*parts][part] - joints[part]) / packet.time_base)
        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
    return packets
