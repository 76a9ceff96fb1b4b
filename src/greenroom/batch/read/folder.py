"""A folder of pictures, videos, recordings and documents: a row for each file, or for each page."""

import logging
import re
from collections.abc import Iterator

from pyarrow.fs import FileType

from greenroom.batch.rows import Row
from greenroom.batch.storage import Location
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.prompt.media.image.documents import has_pages
from greenroom.pipeline.prompt.media.image.pages import count_pages

logger = logging.getLogger(__name__)

MAX_FOLDER_DEPTH = 32
_DOCUMENTS = ".pdf .tif .tiff"
_PICTURES = ".jpg .jpeg .jfif .png .webp .heic .heif .avif .gif .bmp .ppm .pgm .pbm .jp2"
_SOUNDS = ".wav .aif .aiff .au .caf .flac .ape .wv .mp3 .aac .m4a .m4b .ac3 .amr .ogg .oga .opus"
_SOUNDS += " .wma .mka"
_VIDEOS = ".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .mts .m2ts .flv .wmv .ogv"
_SUFFIXES = {"pages": _DOCUMENTS, "image": _PICTURES, "audio": _SOUNDS, "video": _VIDEOS}
KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}


def read_folder(folder: Location, leave_out: Location, plays_sound: bool) -> Iterator[Row]:
    """`leave_out` is the output, which may lie in the folder with its progress."""
    others, example = 0, ""
    for name in _walk(folder, ""):
        if (file := folder / name).suffix in KINDS:
            yield from read_file(folder, name, plays_sound)
        elif not file.path.startswith(leave_out.path):
            others, example = others + 1, example or name
    if others:
        logger.warning("files of other types are left out: %d, such as %s", others, example)


def read_file(folder: Location, name: str, plays_sound: bool) -> Iterator[Row]:
    """With `plays_sound`, a video is taken for a recording."""
    file, kind = folder / name, KINDS[(folder / name).suffix]
    column = {"pages": "image", "video": "audio" if plays_sound else "video"}.get(kind, kind)
    # ./ keeps a name that begins with a space, a tilde or a bracket from meaning something else.
    cells = {column: f"./{name}"}
    try:
        count = _pages(file, name) if kind == "pages" else None
    except InputError as error:
        yield Row(name, {"file": name}, cells, str(error))
        return
    if count is None:
        yield Row(name, {"file": name}, cells)
    for page in range(1, (count or 0) + 1):
        yield Row(f"{name}, page {page}", {"file": name, "page": page}, cells | {"page": page})


def _pages(location: Location, name: str) -> int | None:
    """None if it only has a document's name; it may still be a picture."""
    with location.reading() as file:
        return count_pages(file, name) if has_pages(file) else None


def _walk(folder: Location, prefix: str) -> Iterator[str]:
    if prefix.count("/") > MAX_FOLDER_DEPTH:
        raise InputError(f"{folder} is over {MAX_FOLDER_DEPTH} folders deep; is there a loop?")
    try:
        entries = [(info.base_name, info.type == FileType.Directory) for info in folder.children()]
    except UnicodeDecodeError as error:
        raise InputError(f"{folder}: the name {error.object!r} is not UTF-8; rename it") from None
    for name, is_folder in sorted(entries, key=lambda entry: _naturally(entry[0])):
        if name.startswith(".") or name.lower() in _CLUTTER:
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/")
        else:
            yield prefix + name


def _naturally(name: str) -> tuple[str, str]:
    """So that scan2 comes before scan10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name
