"""Reading a package's small files however they were saved, and keeping greenroom's own."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from greenroom.pipeline.errors import GreenroomError, ModelError, one_line

MAX_CONFIG_BYTES = 16 << 20
MAX_TOKENIZER_BYTES = 256 << 20


def home() -> Path:
    if chosen := os.environ.get("GREENROOM_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "greenroom"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """For a folder under `home()`."""
    try:
        yield
    except OSError as error:
        where = f"{folder} (GREENROOM_HOME chooses the place)"
        raise GreenroomError(f"cannot write to {where}: {one_line(error)}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """A small file under `home()`. Readers see all of it or none, and an equal one is kept."""
    with writing_to(path.parent):
        if is_file(path) and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, it also answers for a name that the OS refuses to look up."""
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    """Likewise."""
    return os.path.isdir(path)  # noqa: PTH112


def exists(path: Path) -> bool:
    """Likewise."""
    return os.path.exists(path)  # noqa: PTH110


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it leaves an unknown `~user` as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(
    path: Path, error: type[GreenroomError] = ModelError, limit: int = MAX_CONFIG_BYTES
) -> str:
    """In any form of Unicode, which is what JSON and YAML allow."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise error(f"{path} is larger than the limit of {limit >> 20} MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as cause:
        raise error(f"cannot read {path}: {one_line(cause)}") from cause
    except UnicodeError as cause:
        raise error(f"cannot read {path}: {one_line(cause)}; save it as UTF-8") from cause


def read_mapping(
    path: Path, error: type[GreenroomError] = ModelError, limit: int = MAX_CONFIG_BYTES
) -> dict[str, Any]:
    """A JSON or YAML file that holds keys and values."""
    text = read_text(path, error, limit)
    try:
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as cause:
        raise error(f"cannot parse {path}: {one_line(cause)}") from cause
    if content is not None and not isinstance(content, dict):
        raise error(f"{path} should hold keys and values, not a {type(content).__name__}")
    return content or {}


def file_within(folder: Path, relative: str) -> Path:
    """A file that a package names. It may not lie outside the package."""
    path = folder / relative
    if "\0" in relative or not _is_within(folder.resolve(), relative):
        raise ModelError(f"{folder} names a file outside itself: {relative!r}")
    if not is_file(path):
        raise ModelError(f"{path} is missing")
    return path


def _is_within(folder: Path, relative: str) -> bool:
    real = Path(os.path.realpath(folder / relative))
    if real.is_relative_to(folder):
        return True
    # In Hugging Face's cache, a snapshot's files are links to its repository's blobs, and a large
    # blob is a link to those that all repositories share. Only such a link may lead there.
    is_spelled_inside = Path(os.path.normpath(folder / relative)).is_relative_to(folder)
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        shared = repository.parent / "blobs"
        is_shared = real.parent.parent == shared and is_file(shared / ".huggingface-shared-blobs")
        if is_spelled_inside and (real.is_relative_to(repository / "blobs") or is_shared):
            return True
    return False


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """One of a package's JSON or YAML files; nothing if it is not there."""
    return read_mapping(file_within(folder, name)) if is_file(folder / name) else {}
