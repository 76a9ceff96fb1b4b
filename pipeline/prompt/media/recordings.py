"""The file of a sound or a video, which may be of any length, and so stays where it is."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from greenroom.pipeline.errors import InputError, one_line

MAX_PIPED_BYTES = 1 << 30


def content_of(path: Path) -> Path | bytes:
    """A pipe can be read only once, so its content is kept."""
    try:
        with path.expanduser().open("rb") as file:
            if file.seekable():
                return path.expanduser().absolute()
            content = file.read(MAX_PIPED_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {str(path)[:200]}: {one_line(error)}") from error
    if len(content) > MAX_PIPED_BYTES:
        raise InputError(f"{path} gave more than a pipe's limit of {MAX_PIPED_BYTES >> 30} GiB")
    return content


@contextmanager
def reading(content: Path | bytes, name: str) -> Iterator[io.BytesIO | io.BufferedReader]:
    if isinstance(content, bytes):
        yield io.BytesIO(content)
        return
    try:
        with content.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {name}: {one_line(error)}") from error
