"""The lines of a text file, however it was saved."""

import codecs
import io
import re
from collections.abc import Generator

from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

MAX_LINE_CHARS = 128 << 20
NOT_TEXT = "it is not UTF-8; save the file as UTF-8 or UTF-16"

_UNDECODED = re.compile("[\udc80-\udcff]")
_MARKS = {  # UTF-32's begins with UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_lines(location: Location) -> Generator[str]:
    """With their endings. Bytes that are not UTF-8 pass, so that they spoil only their own row."""
    with location.reading() as file:
        encoding = _encoding(file.read(512))
        file.seek(0)
        text, number = io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), 0
        try:
            while line := text.readline(MAX_LINE_CHARS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARS:
                    limit = f"the limit of {MAX_LINE_CHARS:,} characters"
                    raise InputError(f"{location}, line {number}: it is longer than {limit}")
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
        except UnicodeError:
            raise InputError(f"{location} is not valid {encoding} after line {number}") from None


def is_text(line: str) -> bool:
    return line.isascii() or not _UNDECODED.search(line)


def _encoding(start: bytes) -> str:
    for marks, encoding in _MARKS.items():
        if start.startswith(marks):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8:  # UTF-16 without its mark: ASCII has a zero byte
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
