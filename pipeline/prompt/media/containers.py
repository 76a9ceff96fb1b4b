"""Opening a file with FFmpeg, and finding the sound or the picture in it."""

from collections.abc import Sequence
from typing import IO, Any, Literal, TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from greenroom.pipeline.errors import InputError

Medium = Literal["audio", "video"]
Track = TypeVar("Track", bound=Stream)

BROADCASTS = {"mpeg", "mpegts", "ogg"}  # files of these can be joined end to end
# Not all that FFmpeg knows: playlists and their kin make it open the files and URLs they name.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,ape,wv,mp3,aac,ac3,eac3,amr,ogg,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts,gif",
    "protocol_whitelist": "none",
}
_BUFFER_BYTES = 1 << 17
_FEW_PACKETS, _MAX_SKIPPED_SHARE = 8, 0.1
_SHOWN_TRACKS = 16
_ASIDES = Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired


def open_container(file: Any) -> InputContainer:
    container: InputContainer = av.open(
        file, "r", container_options=_OPTIONS, buffer_size=_BUFFER_BYTES, metadata_errors="replace"
    )
    return container


def opened(file: IO[bytes], name: str, medium: Medium = "audio") -> InputContainer:
    file.seek(0)
    try:
        return open_container(file)
    except (av.FFmpegError, OSError):
        file.seek(4)
        if file.read(4) == b"ftyp":  # most MP4 files keep their index, and length, at the end
            what = "sound" if medium == "audio" else "frames"
            raise InputError(f"{name} has no index of its {what}; it may be cut short") from None
        raise InputError(f"{name} is not {medium} in a known format") from None


def format_of(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def played(container: InputContainer, name: str, number: int | None = None) -> av.AudioStream:
    """`number` counts its audio tracks from 1."""
    tracks = container.streams.audio
    if tracks and number and number > len(tracks):
        has = ", ".join(map(_described, range(1, _SHOWN_TRACKS + 1), tracks))
        raise InputError(f"{name} has no audio track {number}; it has {has}")
    return _chosen(tracks[number - 1 : number] if number else tracks, name, "audio")


def watched(container: InputContainer, name: str) -> av.VideoStream:
    """A song's cover is not one."""
    tracks = [t for t in container.streams.video if not t.disposition & Disposition.attached_pic]
    return _chosen(tracks, name, "video")


def check_damage(skipped: int, packets: int, name: str) -> None:
    if skipped > max(_FEW_PACKETS, packets * _MAX_SKIPPED_SHARE):
        cause = f"{skipped:,} of its {packets:,} packets cannot be decoded"
        raise InputError(f"{name} is damaged: {cause}")


def _described(number: int, track: Stream) -> str:
    labels = [track.metadata.get(key, "")[:40] for key in ("language", "title")]
    label = ", ".join(repr(text) for text in labels if text not in ("", "und"))
    return f"{number} ({label})" if label else str(number)


def _chosen(tracks: Sequence[Track], name: str, medium: Medium) -> Track:
    """The first track that is marked as the default, or else the first that is no commentary."""
    if not tracks:
        raise InputError(f"{name} has no {medium} track")
    if not (tracks := [track for track in tracks if track.codec_context]):
        raise InputError(f"{name} has no {medium} track in a known codec")
    return min(
        tracks,
        key=lambda t: (not t.disposition & Disposition.default, bool(t.disposition & _ASIDES)),
    )
