"""A picture as a viewer shows it: upright, with square pixels, in sRGB, on white."""

import io
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps

from greenroom.pipeline.errors import InputError

if TYPE_CHECKING:  # imported on use, since most pictures have no profile
    from PIL.ImageCms import ImageCmsTransform

MAX_IMAGE_PIXELS = 170_000_000

# How much longer a pixel may be one way. Less is rounding, and more is a slip of the writer.
_STRETCHES = (1.02, 4.0)
_QUARTER_TURNS = (5, 6, 7, 8)  # among EXIF's orientations
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}
_MAX_PROFILE_BYTES = 16 << 20


def as_shown(image: Image.Image, name: str) -> Image.Image:
    """The result carries no metadata, so showing it again changes nothing."""
    if not (image.width and image.height):
        raise InputError(f"{name} is empty")
    _check_area(image.size, name)
    tallness = _pixel_tallness(image)
    image = ImageOps.exif_transpose(image)
    width, height = image.size
    size = round(width / min(tallness, 1)), round(height * max(tallness, 1))
    _check_area(size, name)

    profile, image = image.info.get("icc_profile"), _in_bytes(image)
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    shown = _in_srgb(image, mode, profile)
    if image.mode == "RGBA":
        shown.putalpha(image.getchannel("A"))
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    shown.info = {}
    return shown if size == shown.size else shown.resize(size)


def too_large(name: str) -> InputError:
    return InputError(f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")


def _check_area(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise too_large(name)


def _pixel_tallness(image: Image.Image) -> float:
    """A pixel's height over its width, once upright. A fax's is about 2."""
    densities = map(image.info.get, ("dpi", "resolution", "aspect"))  # or a PNG's text of that name
    across, down = map(float, next((d for d in densities if isinstance(d, tuple)), (1, 1)))
    least, most = _STRETCHES
    if not (across > 0 and down > 0 and least <= max(across / down, down / across) <= most):
        return 1.0
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return down / across if is_turned else across / down


def _in_bytes(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image, np.float32)  # Pillow would clip these at 255, not scale them
    peak = float(levels.max())
    full = 65535 if image.mode != "F" else 1 if peak <= 1 else max(255, peak)
    return Image.fromarray(np.rint(levels * (255 / full)).clip(0, 255).astype(np.uint8))


def _in_srgb(image: Image.Image, mode: str, profile: object) -> Image.Image:
    if isinstance(profile, bytes) and 0 < len(profile) <= _MAX_PROFILE_BYTES:
        if transform := _transform(profile, mode):
            return transform.apply(image.convert(mode))
    return image.convert("RGB")


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None for sRGB by another name, and for a profile that viewers too would find unusable."""
    from PIL import ImageCms

    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = bytes(level for colour in product(range(0, 256, 51), repeat=3) for level in colour)
    chart = Image.frombytes("RGB", (len(levels) // 3, 1), levels).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
