"""Opening pictures as a viewer shows them: upright, in RGB, on white."""

import hashlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError, one_line

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Array

MAX_IMAGE_BYTES = 256 << 20
MAX_IMAGE_PIXELS = 170_000_000
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000", "ICO"]


@dataclass(frozen=True)
class DeferredPicture:
    """`open` is called just before it is decoded, and may raise to end the work on its prompt."""

    open: Callable[[], bytes]
    is_low_detail: bool  # whatever its request says of the others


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
            image = _as_shown(source, name)
            digest = hashlib.sha256(b"%d,%d:" % image.size + image.tobytes()).digest()
            return Picture(name, image, digest)
        if not isinstance(source, bytes | bytearray):
            kinds = "a path, bytes, a PIL image or an array"
            raise InputError(f"{name} is a {type(source).__name__}, not {kinds}")
        if len(source) > MAX_IMAGE_BYTES:
            raise InputError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return Picture(name, bytes(source), hashlib.sha256(source).digest())

    def decode(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        return _as_shown(read_header(self.content, self.name), self.name)


def read_header(content: bytes, name: str) -> Image.Image:
    """An image that knows its size, and has decoded no pixels yet."""
    try:
        return Image.open(io.BytesIO(content), formats=_readable_formats())
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a known format") from None
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:
        raise _damaged(name, error) from error


@cache
def _readable_formats() -> list[str]:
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


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise _too_large(name) if image.width * image.height else InputError(f"{name} is empty")
    try:
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them
            levels = np.asarray(image, np.float32)
            peak = float(levels.max())
            full = 65535 if image.mode != "F" else 1 if peak <= 1 else max(255, peak)
            image = Image.fromarray(np.rint(levels * (255 / full)).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB")
    except Exception as error:  # the decoders raise many kinds
        raise _damaged(name, error) from error
    if pages > 1:
        raise InputError(f"{name} has {pages} pages; pass each as an image of its own")
    return image


def _too_large(name: str) -> InputError:
    return InputError(f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")


def _damaged(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is damaged: {one_line(error)}")
