"""The pages of PDF and TIFF files, each as a picture."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

import pypdfium2 as pdfium
from PIL import Image

from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.prompt.media.pictures import Picture

MAX_PAGES = 100_000
DOTS_PER_INCH = 200
MAX_PAGE_SIDE = 4096  # pixels; a poster is drawn smaller

_POINTS_PER_INCH = 72
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_pdfium_lock = threading.Lock()  # PDFium allows one caller in a process


def has_pages(file: IO[bytes]) -> bool:
    start = _start(file)
    return start.startswith(_TIFF_MARKS) or _is_pdf(start)


def count_pages(file: IO[bytes], name: str) -> int:
    with _opened(file, name) as document:
        return _length(document, name)


def draw_page(file: IO[bytes], name: str, page: object) -> bytes:
    """As a PNG, since many pages may be waiting for the model. Pages count from 1."""
    with _opened(file, name) as document:
        index = _index(page, _length(document, name), name)
        if isinstance(document, Image.Image):
            document.seek(index)
            image = _upright(document, name)
        else:
            image = _rendered(document, index)
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()


def _start(file: IO[bytes]) -> bytes:
    start = file.read(1024)
    file.seek(0)
    return start


def _is_pdf(start: bytes) -> bool:
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


@contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator[Any]:
    try:
        if _is_pdf(_start(file)):
            with _pdfium_lock, closing(pdfium.PdfDocument(file)) as document:
                yield document
        else:
            yield Image.open(file, formats=["TIFF"])
    except InputError:
        raise
    except Exception as error:  # the decoders raise many kinds
        if getattr(error, "err_code", None) == pdfium.raw.FPDF_ERR_PASSWORD:
            raise InputError(f"{name} needs a password") from None
        raise InputError(f"{name} is damaged: {one_line(error)}") from error


def _length(document: Any, name: str) -> int:
    count: int = document.n_frames if isinstance(document, Image.Image) else len(document)  # type: ignore[attr-defined]
    if not 0 < count <= MAX_PAGES:
        raise InputError(f"{name} has {count:,} pages, not 1 to {MAX_PAGES:,}")
    return count


def _index(page: object, count: int, name: str) -> int:
    if page is None and count > 1:
        raise InputError(f"{name} has {count} pages; a `page` column chooses one")
    number = "1" if page is None else str(page).strip().removesuffix(".0")
    if not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= count):
        raise InputError(f"{name} has no page {number[:20]}: it has {count}")
    return int(number) - 1


def _upright(frame: Image.Image, name: str) -> Image.Image:
    frame.format = None  # as a TIFF, it would be refused for its other pages
    try:
        image = Picture.of(frame, 1).decode()
    except InputError as error:
        raise InputError(str(error).replace("image 1", name, 1)) from None
    across, down = map(float, frame.info.get("dpi", (1, 1)))
    if 1.5 < across / (down or across or 1) < 2.5:  # a fax's pixels are twice as tall as wide
        return image.resize((image.width, round(image.height * across / down)))
    return image


def _rendered(document: Any, index: int) -> Image.Image:
    document.init_forms()  # or what was typed into a form is not drawn
    with closing(document[index]) as page:
        scale = min(DOTS_PER_INCH / _POINTS_PER_INCH, MAX_PAGE_SIDE / max(page.get_size()))
        with closing(page.render(scale)) as bitmap:
            image: Image.Image = bitmap.to_pil().convert("RGB")
            return image
