"""The pages of PDF and TIFF files, each as a picture."""

import io
import logging
from collections.abc import Iterator
from typing import IO, Any

import pypdfium2 as pdfium
from PIL import Image, TiffImagePlugin

from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.documents import is_pdf
from greenroom.pipeline.prompt.media.image.viewing import as_shown
from greenroom.pipeline.prompt.media.isolation import isolated

MAX_PAGES = 100_000
DOTS_PER_INCH = 200
MAX_PAGE_SIDE = 4096  # pixels; a poster is drawn smaller

_POINTS_PER_INCH = 72
_EAST_ASIAN = range(0x2E80, 0xD7B0)

Image.preinit()  # once, and not in the process of every page
logging.getLogger("pypdfium2").setLevel(logging.ERROR)  # it advises rebuilding itself for XFA


def count_pages(file: IO[bytes], name: str) -> int:
    [count] = isolated(_counted, file, name)
    return count


def draw_page(file: IO[bytes], name: str, page: object) -> bytes:
    """As a PNG, since many pages may be waiting for the model. Pages count from 1."""
    [png] = isolated(_drawn, file, name, page)
    return png


def _counted(file: IO[bytes], name: str) -> Iterator[int]:
    yield _length(_opened(file, name), name)


def _drawn(file: IO[bytes], name: str, page: object) -> Iterator[bytes]:
    document = _opened(file, name)
    index = _index(page, _length(document, name), name)
    if isinstance(document, Image.Image):
        document.seek(index)
        image = as_shown(document, name)
    else:
        image = _rendered(document, index, name)
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    yield png.getvalue()


def _opened(file: IO[bytes], name: str) -> Any:
    """It is never closed: its process ends with it."""
    if not is_pdf(file):
        return TiffImagePlugin.TiffImageFile(file)
    try:
        return pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise InputError(f"{name} needs a password") from None
        raise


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


def _rendered(document: Any, index: int, name: str) -> Image.Image:
    if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
        raise InputError(f"{name} is a dynamic XFA form; print it to a plain PDF first")
    # Without these, what was typed into a form is not drawn. Merging keeps a form's fields but
    # often drops their list, and then they are made part of the page.
    if not document.init_forms():
        pdfium.raw.FPDFPage_Flatten(document[index], pdfium.raw.FLAT_NORMALDISPLAY)
    page = document[index]
    scale = min(DOTS_PER_INCH / _POINTS_PER_INCH, MAX_PAGE_SIDE / max(page.get_size()))
    image: Image.Image = page.render(scale).to_pil().convert("RGB")
    if letter := _letter_without_a_glyph(page):
        raise InputError(
            f"page {index + 1} of {name} does not embed its font, and no font here has {letter!r}; "
            "install one, such as Noto CJK"
        )
    return image


def _letter_without_a_glyph(page: Any) -> str | None:
    """PDFium brings stand-ins for Latin fonts, but leaves Chinese, Japanese and Korean blank.

    This changes the page, so draw it first.
    """
    raw = pdfium.raw
    # A lone blank letter has no width, and would be left out of the text. An outline gives it some.
    for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        if raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(run, 1)
            run.transform(pdfium.PdfMatrix())  # which measures it again
    text = page.get_textpage()
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if code not in _EAST_ASIAN or not chr(code).isalpha():
            continue
        run = raw.FPDFText_GetTextObject(text, index)
        font = raw.FPDFTextObj_GetFont(run)
        is_shown = raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
        if is_shown and not raw.FPDFFont_GetIsEmbedded(font):
            if not raw.FPDFFont_GetGlyphPath(font, code, 1.0):
                return chr(code)
    return None
