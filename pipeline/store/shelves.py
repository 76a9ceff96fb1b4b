"""Where things are in the store.

packages/<owner>--<name>/<commit>/          a package; it appears by one rename
packages/<owner>--<name>/refs/<revision>    the commit last pulled for that revision, or the
                                            snapshot of a repository that needed no converting
packages/<owner>--<name>/downloads          the files that we brought into Hugging Face's cache
packages/local/<hash of a checkpoint folder's files>/, and <hash>.source with that folder's path
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from greenroom.pipeline.files import home, is_file, write_atomically
from greenroom.pipeline.package.fingerprint import file_identity, short_hash


def shelf_of(name: str) -> Path:
    return home() / "packages" / name.replace("/", "--")


def local_package(checkpoint: Path) -> Path:
    files = sorted([*checkpoint.iterdir(), *checkpoint.glob("*_templates/*")])
    return shelf_of("local") / short_hash(*map(file_identity, filter(is_file, files)))


def read_paths(note: Path) -> list[Path]:
    with suppress(OSError):
        return [Path(os.fsdecode(path)) for path in note.read_bytes().split(b"\0") if path]
    return []


def write_paths(note: Path, paths: Iterable[Path]) -> None:
    write_atomically(note, b"\0".join(map(os.fsencode, paths)))
