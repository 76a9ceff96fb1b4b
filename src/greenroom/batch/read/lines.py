"""The lines of a text file, however it was saved."""

import io
import logging
import re
from collections.abc import Generator
from dataclasses import dataclass

import chardet

from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError

logger = logging.getLogger(__name__)

MAX_LINE_CHARS = 128 << 20

_SAMPLE_BYTES, _BLOCK_BYTES = 32 << 10, 1 << 10
_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
_CODE_PAGES = "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp874 cp932 gb18030 cp949 big5"
_ENCODINGS = f"{_UNICODE} {_CODE_PAGES}".split()  # those that Windows and spreadsheets save in
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    location: Location
    encoding: str

    @staticmethod
    def of(location: Location) -> "TextFile":
        guess = chardet.detect(
            _sample(location),
            max_bytes=_SAMPLE_BYTES,
            include_encodings=_ENCODINGS,
            compat_names=False,
        )
        encoding = guess["encoding"] or "utf-8"  # None is for control characters
        if encoding not in _UNICODE.split():
            advice = "if that garbles it, save it as UTF-8"
            logger.warning("%s is read as %s; %s", location, encoding, advice)
        return TextFile(location, encoding)

    def lines(self) -> Generator[str]:
        """With their endings. Bytes that mean nothing pass, and spoil only their own row."""
        with self.location.reading() as file:
            text, number = io.TextIOWrapper(file, self.encoding, "surrogateescape", newline=""), 0
            try:
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        cause = f"it is longer than the limit of {MAX_LINE_CHARS:,} characters"
                        raise InputError(f"{self.location}, line {number}: {cause}")
                    yield line.lstrip("\ufeff")  # files that were joined have a mark each
            except UnicodeError:
                cause = f"is not valid {self.encoding} after line {number}"
                raise InputError(f"{self.location} {cause}") from None

    def fault(self, text: str) -> str | None:
        if text.isascii() or not _UNDECODED.search(text):
            return None
        return f"it is not valid {self.encoding}; save the whole file as UTF-8"


def _sample(location: Location) -> bytes:
    """The file's start, and then the blocks that are more than ASCII, however late they come."""
    with location.reading() as file:
        sample: bytes = file.read(_BLOCK_BYTES)
        blocks = io.BufferedReader(file)
        while len(sample) <= _SAMPLE_BYTES and (block := blocks.read(_BLOCK_BYTES)):
            sample += b"" if block.isascii() else block
    return sample
