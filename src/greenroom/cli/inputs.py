"""The files that a command is given, and its standard input. Each is read once, and at once."""

import json
import sys
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from greenroom.pipeline.errors import InputError, one_line

MAX_TENSOR_BYTES = 4 << 30


def read_media(
    images: list[Path] | None, pages: str | None, videos: list[Path] | None
) -> dict[str, list[object]]:
    """From the flags of `MEDIA` to the keywords of a request."""
    return {
        "images": read_pictures(images or [], pages),
        "videos": [read_video(path) for path in videos or ()],
    }


def read_pictures(paths: list[Path], pages: str | None) -> list[object]:
    """Their bytes, so that a conversation does not change when a file does."""
    from greenroom.pipeline.prompt.media.image.documents import pictures_of
    from greenroom.pipeline.prompt.media.image.source import Picture
    from greenroom.pipeline.prompt.messages import MAX_MEDIA

    contents: list[object] = []
    for path, pictures in zip(paths, pictures_of(paths, pages, MAX_MEDIA), strict=True):
        if pictures == [path]:
            picture = Picture.of(path, 1)
            picture.decode(with_profile=False)  # while an error can still name the file
            contents.append(picture.content)
        else:
            contents += pictures
    return contents


def read_video(path: Path) -> object:
    from greenroom.pipeline.prompt.media.video.source import open_video

    return open_video(path, 1)


def read_prompt() -> str:
    from greenroom.pipeline.prompt.messages import MAX_PROMPT_CHARS

    data = sys.stdin.buffer.read((limit := 4 * MAX_PROMPT_CHARS) + 1)
    if len(data) > limit:
        raise InputError(f"the prompt has too many characters; the limit is {MAX_PROMPT_CHARS:,}")
    try:
        return data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeError as error:
        raise InputError(f"standard input is not text: {one_line(error)}") from None


def read_tensors(path: Path) -> dict[str, Any]:
    import numpy as np

    try:
        with ZipFile(path) as zipped, np.load(path, allow_pickle=False) as archive:
            if sum(entry.file_size for entry in zipped.infolist()) > MAX_TENSOR_BYTES:
                raise ValueError(f"it holds more than the limit of {MAX_TENSOR_BYTES >> 30} GiB")
            return dict(archive)
    except Exception as error:  # from the file, the archive or an array's header
        raise InputError(f"cannot read {path} as an .npz: {one_line(error)}") from error
