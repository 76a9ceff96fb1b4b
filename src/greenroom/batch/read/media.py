"""From a cell to the picture, the video or the sound that the engine takes."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from greenroom.batch.rows import unwrapped
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.documents import has_pages
from greenroom.pipeline.prompt.media.image.pages import draw_page
from greenroom.pipeline.prompt.media.image.source import MAX_IMAGE_BYTES
from greenroom.pipeline.prompt.media.recordings import MAX_PIPED_BYTES


def load_image(cell: Any, base: Location, page: object) -> Any:
    """`page` chooses among the pages of a PDF or a TIFF."""
    source = _located(cell, base)
    if isinstance(source, bytes) and has_pages(file := io.BytesIO(source)):
        return draw_page(file, "the document", page)
    if not isinstance(source, Location):
        return source
    with source.reading() as file:
        if has_pages(file):
            return draw_page(file, source.name, page)
    return _content(source, MAX_IMAGE_BYTES)


def load_sound(cell: Any, base: Location) -> Any:
    match source := _located(cell, base):
        case Location():
            return _content(source, MAX_PIPED_BYTES)
        case list():
            return np.asarray(source, np.float32)
        case (list() as samples, rate):
            return np.asarray(samples, np.float32), rate
    return source


def load_video(cell: Any, base: Location) -> Any:
    source = _located(cell, base)
    return _content(source, MAX_PIPED_BYTES) if isinstance(source, Location) else source


def _located(cell: Any, base: Location) -> Any:
    source = unwrapped(cell)
    if not isinstance(source, str):
        return source
    if not source.startswith("data:"):
        return base.find(source)
    try:
        return base64.b64decode(source.partition(";base64,")[2])
    except ValueError:
        raise InputError("a data: URL is not valid base64") from None


def _content(location: Location, limit: int) -> Path | bytes:
    """The engine reads a local file itself: its errors name it, and a recording is streamed."""
    if location.is_local and location.info().is_file:
        return Path(location.path)
    return location.read(limit)
