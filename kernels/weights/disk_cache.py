"""Weights in a form that is slow to make, cached on disk and memory-mapped."""

import hashlib
import logging
import mmap
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import memory
from greenroom.kernels.weights.progress import tracked

logger = logging.getLogger(__name__)

_RELEASE_BYTES = 32 << 20  # or a first load would hold the weights twice


def cached_bytes(
    folder: Path, recipe: object, suffix: str, parts: Iterable[Array], size: int
) -> Array | None:
    """The parts, which are read only if no file has them. None if that cannot be written."""
    path = folder / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}{suffix}"
    try:
        return _map_file(path, parts, size)
    except OSError as error:
        logger.warning("packed weights stay in memory: cannot write %s (%s)", path, error)
        return None


def _map_file(path: Path, parts: Iterable[Array], size: int) -> Array:
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                with closing(tracked(path.name, parts, size)) as passing:
                    _stamp(path, _write_atomically(path, passing), _state(path))
    with suppress(OSError):
        os.utime(path.with_suffix(".stamp"))  # what goes unused for long is evicted
    with path.open("rb") as file:
        region = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    memory.advise(region, "MADV_HUGEPAGE")  # every step walks all of its pages
    return np.frombuffer(region, np.uint8)


def _is_whole(path: Path) -> bool:
    """Its stamp has the hash that it was written with. It is read only if it has changed since."""
    try:
        digest, _, stamped = path.with_suffix(".stamp").read_text("latin-1").partition(" ")
        if (state := _state(path)) == stamped:
            return True
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                return False
    except OSError:
        return False
    with suppress(OSError):
        _stamp(path, digest, state)
    return True


def _state(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"  # no program can restore ctime


def _stamp(path: Path, digest: str, state: str) -> None:
    path.with_suffix(".stamp").write_text(f"{digest} {state}")


def _write_atomically(path: Path, parts: Iterable[Array]) -> str:
    """Returns the content's hash."""
    partial, content = path.with_suffix(".partial"), hashlib.sha256()
    try:
        with partial.open("wb") as file:
            for part in parts:
                file.write(part.data)
                content.update(part.data)
                if file.tell() % _RELEASE_BYTES < part.nbytes:
                    memory.release_sources()
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return content.hexdigest()
