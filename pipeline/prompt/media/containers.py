"""Opening a file with FFmpeg, and finding the sound in it."""

from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Disposition

from greenroom.pipeline.errors import InputError

# Not all that FFmpeg knows: playlists and their kin make it open the files and URLs they name.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,ape,wv,mp3,aac,ac3,eac3,amr,ogg,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts",
    "protocol_whitelist": "none",
}
_BUFFER_BYTES = 1 << 17
_ASIDES = Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired


def open_container(file: Any) -> InputContainer:
    container: InputContainer = av.open(
        file, "r", container_options=_OPTIONS, buffer_size=_BUFFER_BYTES, metadata_errors="replace"
    )
    return container


def opened(file: IO[bytes], name: str) -> InputContainer:
    file.seek(0)
    try:
        return open_container(file)
    except (av.FFmpegError, OSError):
        file.seek(4)
        if file.read(4) == b"ftyp":  # most MP4 files keep their index, and length, at the end
            raise InputError(f"{name} has no index of its sound; it may be cut short") from None
        raise InputError(f"{name} is not audio in a known format") from None


def format_of(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def played(container: InputContainer, name: str) -> av.AudioStream:
    """The first track that is marked as the default, or else the first that is no commentary."""
    if not container.streams.audio:
        raise InputError(f"{name} has no audio track")
    if not (tracks := [track for track in container.streams.audio if track.codec_context]):
        raise InputError(f"{name} has no audio track in a known codec")
    return min(
        tracks,
        key=lambda t: (not t.disposition & Disposition.default, bool(t.disposition & _ASIDES)),
    )
