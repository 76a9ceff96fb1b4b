"""The file of a sound or a video, which may be of any length, and so stays where it is."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from greenroom.pipeline.errors import InputError, one_line

logger = logging.getLogger(__name__)
T = TypeVar("T")

MAX_PIPED_BYTES = 1 << 30
SPLICE_SECONDS = 10.0  # in a broadcast, a larger jump is where another recording begins

Content = Path | bytes | io.IOBase  # the last is an open file on disk, which its owner closes


class Cursor(io.RawIOBase):
    """A position of its own in a file that `read_at(offset, count)` reads."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at = read_at
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = self._read_at(self._position, min(len(buffer), 1 << 20))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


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
def reading(content: Content, name: str) -> Iterator[io.BytesIO | io.BufferedReader]:
    """Any number may read one content at once."""
    if isinstance(content, bytes):
        yield io.BytesIO(content)
        return
    try:
        with content.open("rb") if isinstance(content, Path) else _reopened(content) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {name}: {one_line(error)}") from error


def without_warnings(items: Iterable[T | str], name: str) -> Iterator[T]:
    """A decoder in isolation cannot log, so it gives its warnings among its results."""
    for item in items:
        if isinstance(item, str):
            logger.warning("%s: %s", name, item)
        else:
            yield item


def _reopened(file: io.IOBase) -> io.BufferedReader:
    def read_at(offset: int, count: int) -> bytes:
        return os.pread(file.fileno(), count, offset)

    return io.BufferedReader(Cursor(read_at, os.fstat(file.fileno()).st_size))
