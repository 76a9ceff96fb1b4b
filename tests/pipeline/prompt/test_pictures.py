import io
import struct
import zlib
from dataclasses import astuple

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from greenroom import InputError
from greenroom.pipeline.prompt.media.image.pages import draw_page
from greenroom.pipeline.prompt.media.image.source import Picture
from greenroom.pipeline.prompt.processors.base import Resolution
from greenroom.pipeline.prompt.processors.idefics3 import Idefics3Tiling
from support import profiles

# White, with a black block at the top left: every turn and flip of it differs.
UPRIGHT = np.full((32, 48, 3), 255, np.uint8)
UPRIGHT[:16, :16] = 0
SHOWN = Image.fromarray(UPRIGHT)


def saved(image, kind, **options):
    pillow_heif.register_heif_opener()
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def sideways(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(SHOWN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def black_on_nothing():
    return Image.fromarray(np.dstack([np.zeros_like(UPRIGHT), 255 - UPRIGHT[:, :, 0]]))


SOURCES = {
    **{
        kind: lambda kind=kind: saved(SHOWN, kind)
        for kind in ("PNG", "WEBP", "HEIF", "BMP", "TIFF")
    },
    **{f"turned {kind}": lambda kind=kind: sideways(kind) for kind in ("JPEG", "PNG", "TIFF")},
    **{mode: lambda mode=mode: saved(SHOWN.convert(mode), "PNG") for mode in ("L", "P", "1")},
    "CMYK": lambda: saved(SHOWN.convert("CMYK"), "JPEG"),
    "16-bit": lambda: saved(Image.fromarray(UPRIGHT[:, :, 0] * np.uint16(255) + 400), "PNG"),
    "transparent": lambda: saved(black_on_nothing(), "PNG"),
    "animated": lambda: saved(SHOWN, "GIF", save_all=True, append_images=[SHOWN.rotate(180)]),
    "PIL": lambda: SHOWN,
    "array": lambda: UPRIGHT,
    "float array": lambda: UPRIGHT / 255,
    "grey array": lambda: UPRIGHT[:, :, 0],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_picture_is_what_a_viewer_shows(kind):
    pixels = np.asarray(Picture.of(SOURCES[kind](), 1).decode())
    assert pixels.shape == UPRIGHT.shape
    assert abs(pixels.astype(int) - UPRIGHT).mean() < 3


def by_every_door(content):
    """The pixels of a file, of a PIL image, and of a batch's page."""
    sources = [content, Image.open(io.BytesIO(content))]
    if sources[1].format == "TIFF":
        sources.append(draw_page(io.BytesIO(content), "scan.tif", 1))
    sources.append(Picture.of(content, 1).decode())  # a second showing changes nothing
    return [np.asarray(Picture.of(source, 1).decode(), int) for source in sources]


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "JPEG"])
@pytest.mark.parametrize(
    ("dpi", "height", "width"),
    [((204, 98), 67, 48), ((204, 391), 32, 92), ((300, 299), 32, 48), ((72, 1), 32, 48)],
)
def test_pixels_are_made_square(kind, dpi, height, width):
    expected = np.asarray(SHOWN.resize((width, height)))
    for content in (saved(SHOWN, kind, dpi=dpi), sideways(kind, dpi=dpi[::-1])):
        for pixels in by_every_door(content):
            assert pixels.shape == expected.shape
            assert abs(pixels - expected).mean() < 3


@pytest.mark.parametrize(
    ("kind", "mode", "colour", "profile", "light"),
    [
        *(
            (kind, "RGB", (51, 102, 204), profiles.linear_bgr, (0.8, 0.4, 0.2))
            for kind in ("JPEG", "PNG", "TIFF", "WEBP", "HEIF")
        ),
        ("PNG", "P", (51, 102, 204), profiles.linear_bgr, (0.8, 0.4, 0.2)),
        ("PNG", "RGBA", (51, 102, 204, 255), profiles.linear_bgr, (0.8, 0.4, 0.2)),
        ("PNG", "RGBA", (51, 102, 204, 0), profiles.linear_bgr, (1, 1, 1)),
        ("JPEG", "L", 51, profiles.linear_grey, (0.2, 0.2, 0.2)),
        ("PNG", "LA", (51, 255), profiles.linear_grey, (0.2, 0.2, 0.2)),
        ("PNG", "I;16", 51 * 257, profiles.linear_grey, (0.2, 0.2, 0.2)),
        ("JPEG", "CMYK", (51, 0, 0, 0), profiles.linear_inks, (0.8, 1, 1)),
        ("TIFF", "CMYK", (0, 0, 0, 153), profiles.linear_inks, (0.4, 0.4, 0.4)),
    ],
)
def test_a_colour_profile_is_applied(kind, mode, colour, profile, light):
    content = saved(Image.new(mode, (16, 16), colour), kind, icc_profile=profile())
    for pixels in by_every_door(content):
        assert abs(pixels - profiles.in_srgb(np.array(light))).max() < 5


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        profiles.linear_inks(),
        profiles.linear_bgr()[:150],
    ],
    ids=["sRGB", "of another mode", "damaged"],
)
def test_some_profiles_change_nothing(profile):
    levels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for pixels in by_every_door(saved(Image.fromarray(levels), "PNG", icc_profile=profile)):
        assert (pixels == levels).all()


def test_measuring_a_picture_leaves_its_colours_alone(monkeypatch):
    monkeypatch.setattr(ImageCms.ImageCmsTransform, "apply", lambda *_: pytest.fail("it converted"))
    content = sideways("JPEG", icc_profile=profiles.linear_bgr())
    assert Idefics3Tiling().measure(Picture.of(content, 1)) == SHOWN.size


def test_the_extension_does_not_matter(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(saved(SHOWN, "PNG"))
    assert (np.asarray(Picture.of(path, 1).decode()) == UPRIGHT).all()


def claiming(width, height):
    png = saved(SHOWN, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"not a picture", "not an image"),
        (lambda: b"", "not an image"),
        (lambda: saved(SHOWN, "PNG")[:-40], "damaged"),
        (lambda: claiming(50_000, 50_000), "limit of 170,000,000 pixels"),
        (lambda: saved(SHOWN, "TIFF", save_all=True, append_images=[SHOWN]), "2 pages"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "scan.png").write_bytes(content())
    with pytest.raises(InputError, match=f"scan.png .*{cause}"):
        Picture.of(path, 1).decode()


def test_the_same_bytes_at_another_shape_are_another_picture():
    assert Picture.of(UPRIGHT, 1).digest != Picture.of(UPRIGHT.reshape(48, 32, 3), 1).digest


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (4000, 2), (2, 4000), (451, 300)])
@pytest.mark.parametrize("options", [{}, {"detail": "low"}, {"max_pixels": 4 * 32 * 32}])
def test_the_layout_has_slots_for_every_tile(size, options):
    config = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    tiling, resolution = Idefics3Tiling(**config, image_seq_len=4), Resolution(**options)
    text, parts, *_ = astuple(tiling.layout(size, resolution))
    shapes = [
        feed["pixel_values"].shape for feed in tiling.feeds(Image.new("RGB", size), resolution)
    ]
    assert shapes == [(1, 3, 32, 32)] * parts
    assert text.count("<image>") == 4 * parts
    assert parts <= (1 if "detail" in options else 5 if options else 17)
