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

_SAMPLE_BYTES = 16 << 10
_USUAL = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252"
_OTHER_CODE_PAGES = (
    "cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 gb18030 cp949 big5"
)
_TELLING_BYTES = 12  # beyond ASCII. Given fewer, chardet takes "£5" for Polish and "à" for Russian
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    location: Location
    encoding: str

    @staticmethod
    def of(location: Location) -> "TextFile":
        encoding = _encoding_of(_sample(location))
        if not encoding.startswith("utf"):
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


def _encoding_of(sample: bytes) -> str:
    is_telling = len(sample) - len(sample.decode("ascii", "ignore")) >= _TELLING_BYTES
    name = chardet.detect(
        # A last line needs its end, and a byte past `max_bytes` says that the file goes on.
        sample + b"\n\n",
        max_bytes=len(sample) + 1,
        include_encodings=_USUAL.split() + (_OTHER_CODE_PAGES.split() if is_telling else []),
        compat_names=False,
    )["encoding"]
    return "utf-8" if name is None or name == "ascii" else name  # None is for control characters


def _sample(location: Location) -> bytes:
    """The first line, and the first that are more than plain ASCII, however late they come."""
    with location.reading() as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        lines, size = [text.readline(MAX_LINE_CHARS)], 0
        while size < _SAMPLE_BYTES and (line := text.readline(MAX_LINE_CHARS)):
            if not line.isascii() or "\0" in line:
                lines.append(line)
                size += len(line)
    # One stray byte would make all of a UTF-8 file look like a code page, and garble every row.
    sound = [line for line in lines if not _UNDECODED.search(line)]
    if sum(not line.isascii() and "\0" not in line for line in sound) >= len(lines) - len(sound):
        lines = sound
    return "".join(lines).encode(errors="surrogateescape")
