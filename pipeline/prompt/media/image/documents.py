"""A PDF or a TIFF among a prompt's pictures, where it stands for its pages."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from greenroom.pipeline.errors import InputError

PageChoice = str | int | Iterable[int]  # as a printer takes it, "1-3,7,9-", or the numbers

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_RANGE = re.compile(r"(\d{1,9})(?:\s*([-\u2013])\s*(\d{1,9})?)?")


def has_pages(file: IO[bytes]) -> bool:
    return _start(file).startswith(_TIFF_MARKS) or is_pdf(file)


def is_pdf(file: IO[bytes]) -> bool:
    return _start(file).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def pictures_of(sources: Sequence[Any], pages: PageChoice | None, limit: int) -> list[list[Any]]:
    """For each source, the chosen pages if it is a document, or else itself."""
    ranges = [(1, None)] if pages is None else _ranges(pages)
    with ExitStack() as stack:
        documents = {
            at: (file, f"image {at + 1}" if isinstance(source, bytes) else os.fspath(source))
            for at, source in enumerate(sources[: limit + 1])
            if (file := _document(source, stack))
        }
        if not documents:
            if pages is not None:
                raise InputError("pages: it chooses among the pages of a PDF or a TIFF; give one")
            return [[source] for source in sources]
        from greenroom.pipeline.prompt.media.image.pages import (  # slow to import
            count_pages,
            draw_page,
        )

        chosen, room = {}, limit - (len(sources) - len(documents))
        for at, (file, name) in documents.items():
            spans = _within(ranges, count_pages(file, name), name)
            if (count := sum(map(len, spans))) > room:
                problem = f"{name} would give {count:,} pages, and a prompt takes {limit} pictures"
                raise InputError(f"{problem}: choose some, as with --pages 1-4, or run a batch")
            chosen[at], room = [page for span in spans for page in span], room - count
        return [
            [draw_page(*documents[at], page) for page in chosen[at]] if at in chosen else [source]
            for at, source in enumerate(sources)
        ]


def _document(source: object, stack: ExitStack) -> IO[bytes] | None:
    file: IO[bytes] | None = io.BytesIO(source) if isinstance(source, bytes) else None
    with suppress(OSError, ValueError, RuntimeError):  # as a picture, it will say what is wrong
        # A look at a pipe would use it up.
        if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
            file = stack.enter_context(path.open("rb"))
    return file if file and has_pages(file) else None


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(1024)
    file.seek(0)
    return start


def _ranges(pages: PageChoice) -> list[tuple[int, int | None]]:
    """The first and the last page of each. None is the document's last."""
    if isinstance(pages, Iterable) and not isinstance(pages, str):
        pages = ",".join(map(str, pages))
    ranges: list[tuple[int, int | None]] = []
    for word in str(pages).split(","):
        if match := _RANGE.fullmatch(word.strip()):
            first, last = int(match[1]), int(match[3] or match[1])
        if not match or not 1 <= first <= last:
            raise InputError(f"pages: {word[:20]!r} is not like 3, 1-4 or 5-; they count from 1")
        ranges.append((first, None if match[2] and not match[3] else last))
    return ranges


def _within(ranges: Sequence[tuple[int, int | None]], count: int, name: str) -> list[range]:
    if (highest := max(last or first for first, last in ranges)) > count:
        raise InputError(f"{name} has no page {highest}: it has {count}")
    return [range(first, (last or count) + 1) for first, last in ranges]
