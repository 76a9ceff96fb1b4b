"""Videos whose sound and frames are placed on their clock as a test likes."""

import io
from fractions import Fraction
from itertools import chain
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


def numbered(number, size=(64, 48)):
    """A frame that tells its number in twelve bars, and is otherwise unlike in every corner."""
    width, height = size
    ramps = np.meshgrid(np.linspace(30, 220, width), np.linspace(30, 220, height))
    frame = np.stack([*ramps, np.full((height, width), 40 + number * 37 % 180)], axis=-1)
    frame[: height // 3] = 255 * (number >> (np.arange(width) * 12 // width) & 1)[:, None]
    return frame.astype(np.uint8)


def number_of(frame):
    row = np.asarray(frame.convert("L"))[frame.height // 6]
    return sum(1 << bit for bit in range(12) if row[int((bit + 0.5) * frame.width / 12)] > 127)


def write_video(path, frames, rate=25, *, codec="libx264", times=None, turn=None, **settings):
    """`frames` are arrays, or a count of `numbered` ones. `times` are in milliseconds."""
    frames = map(numbered, range(frames)) if isinstance(frames, int) else iter(frames)
    first = next(frames)
    options = settings.pop("options", {"g": "12", "bf": "2", "sc_threshold": "0", "b": "2M"})
    with av.open(str(path), "w", container_options=settings.pop("container", {})) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = first.shape[:2]
        settings |= {"thread_count": 1} | ({"time_base": Fraction(1, 1000)} if times else {})
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        colours = {"dst_colorspace": {1: "itu709"}.get(settings.get("colorspace"))}
        colours["dst_color_range"] = settings.get("color_range")
        for number, array in enumerate(chain([first], frames)):
            frame = av.VideoFrame.from_ndarray(array, "rgba" if array.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=stream.pix_fmt, **colours)
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def lossless(path, count, rate=5, size=(64, 48)):
    """Every reader decodes this to exactly its `numbered` frames."""
    frames = (numbered(number, size) for number in range(count))
    return write_video(path, frames, rate, codec="png", pix_fmt="rgb24", options={})
