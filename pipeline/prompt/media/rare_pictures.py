"""Decoding a picture in isolation. The nursery imports this, and so the readers, just once."""

from collections.abc import Iterator
from typing import IO

from PIL import Image

from greenroom.pipeline.prompt.media.pictures import only_page, read_header, readable_formats

readable_formats()


def decoded(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    yield only_page(read_header(file.read(), name), name)
