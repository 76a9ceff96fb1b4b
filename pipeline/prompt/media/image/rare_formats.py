"""Decoding a picture in isolation. The nursery imports this, and so the readers, just once."""

from collections.abc import Iterator
from typing import IO

from PIL import Image

from greenroom.pipeline.prompt.media.image.source import only_page, read_header, readable_formats

readable_formats()


def decoded(file: IO[bytes], name: str, with_profile: bool) -> Iterator[Image.Image]:
    yield only_page(read_header(file.read(), name), name, with_profile=with_profile)
