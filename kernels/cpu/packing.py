"""Packed weights, cached on disk and memory-mapped."""

import hashlib
import logging
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
from filelock import FileLock

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import memory
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.cpu.panels import LAYOUT_VERSION, pack, packed_bytes
from greenroom.kernels.plan import Linear

logger = logging.getLogger(__name__)


class Packer:
    """`folder` belongs to one set of weights; replicas share its files."""

    def __init__(
        self, library: Library, *, exact: bool, folder: Path | None, in_words: bool = False
    ) -> None:
        self._folder = folder
        self._formats: dict[str, str] = {}
        if exact:
            self._formats = {"int8": "float32", "int4": "float32"}
            return
        if in_words:
            self._formats = {"float16": "int16", "bfloat16": "int16"}
        if library.has_bf16_dot:
            self._formats["bfloat16"] = "bfloat16 dot"

    def format(self, op: Linear) -> str:
        """What the kernels will multiply in: one of abi.FORMATS."""
        return self._formats.get(op.format, op.format)

    def load(self, ops: Sequence[Linear]) -> list[Array]:
        """Each operation's panels."""
        offsets = [0, *accumulate(packed_bytes(op, self.format(op)) for op in ops)]
        names = [[weight.name for weight in op.weights] for op in ops]
        blob = None
        if ops and self._folder and all(map(all, names)):
            recipe = repr((LAYOUT_VERSION, names, offsets, [op.gated for op in ops]))
            path = self._folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.panels"
            try:
                blob = _map_file(path, self._pack_each(ops), offsets[-1])
            except OSError as error:
                logger.warning("packed weights stay in memory: cannot write %s (%s)", path, error)
        if blob is None:
            blob = memory.untouched_zeros((offsets[-1],), np.uint8)
            for panels, start in zip(self._pack_each(ops), offsets, strict=False):
                blob[start : start + len(panels)] = panels
        return np.split(blob, offsets[1:])[:-1]

    def _pack_each(self, ops: Sequence[Linear]) -> Iterator[Array]:
        return (pack(op, self.format(op)) for op in ops)


def _map_file(path: Path, parts: Iterable[Array], size: int) -> Array:
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _is_whole(path):
                _stamp(path, _write_atomically(path, parts), _state(path))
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
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return content.hexdigest()
