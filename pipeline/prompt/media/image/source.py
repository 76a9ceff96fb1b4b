"""Opening pictures, from whatever form they are given in."""

import hashlib
import io
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, one_line
from greenroom.pipeline.prompt.media.image.viewing import as_shown, too_large

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Array

MAX_IMAGE_BYTES = 256 << 20
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "ICO"]
# Large libraries that browsers have not hardened. The common formats skip the cost of isolation.
_ISOLATED_FORMATS = {"HEIF", "TIFF", "JPEG2000"}


@dataclass(frozen=True)
class Picture:
    """Known by its content at once, but decoded only on demand."""

    name: str
    content: bytes | Image.Image
    digest: bytes

    @staticmethod
    def of(source: ImageSource, number: int) -> "Picture":
        name = f"image {number}"
        if isinstance(source, str | os.PathLike):
            name, source = os.fspath(source), _read(Path(source))
        if isinstance(source, np.ndarray):
            source = _from_array(source, name)
        if isinstance(source, Image.Image):
            image = only_page(source, name)
            digest = hashlib.sha256(b"%d,%d:" % image.size + image.tobytes()).digest()
            return Picture(name, image, digest)
        if not isinstance(source, bytes | bytearray):
            kinds = "a path, bytes, a PIL image or an array"
            raise InputError(f"{name} is a {type(source).__name__}, not {kinds}")
        if len(source) > MAX_IMAGE_BYTES:
            raise InputError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return Picture(name, bytes(source), hashlib.sha256(source).digest())

    def decode(self, *, with_profile: bool = True) -> Image.Image:
        """A colour profile takes longer than all the rest, and changes no size."""
        if isinstance(self.content, Image.Image):
            return self.content
        header = read_header(self.content, self.name)
        if header.format not in _ISOLATED_FORMATS:
            return only_page(header, self.name, with_profile=with_profile)
        from greenroom.pipeline.prompt.media import isolation
        from greenroom.pipeline.prompt.media.image import rare_formats

        file = io.BytesIO(self.content)
        [image] = isolation.isolated(rare_formats.decoded, file, self.name, with_profile)
        return image


def read_header(content: bytes, name: str) -> Image.Image:
    """An image that knows its size, and has decoded no pixels yet."""
    try:
        return Image.open(io.BytesIO(content), formats=readable_formats())
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a known format") from None
    except Image.DecompressionBombError:
        raise too_large(name) from None
    except Exception as error:
        raise _damaged(name, error) from error


@cache
def readable_formats() -> list[str]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _read(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            size = os.fstat(file.fileno()).st_size or MAX_IMAGE_BYTES  # a pipe has no size
            return file.read(min(size, MAX_IMAGE_BYTES) + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {str(path)[:200]}: {one_line(error)}") from error


def _from_array(array: Array, name: str) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise InputError(f"{name} is {list(array.shape)}, not [height, width, channels]")
    top = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if array.dtype.kind not in "fbiu" or not 0 <= array.min() <= array.max() <= top:
        raise InputError(f"{name} is {array.dtype}, so its values must lie from 0 to {top}")
    scaled = array if top == 255 else np.rint(array * np.float32(255 / top))
    return Image.fromarray(scaled.astype(np.uint8))


def only_page(image: Image.Image, name: str, *, with_profile: bool = True) -> Image.Image:
    try:
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        if pages > 1:
            raise InputError(f"{name} has {pages} pages; pass each as an image of its own")
        if not with_profile:
            image.info.pop("icc_profile", None)
        return as_shown(image, name)
    except InputError:
        raise
    except Exception as error:  # the decoders raise many kinds
        raise _damaged(name, error) from error


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is damaged: {one_line(error)}")
