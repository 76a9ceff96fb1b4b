"""Host memory for the kernels."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from weakref import WeakSet

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.arrays import Array

_sources: WeakSet[mmap.mmap] = WeakSet()


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An aligned array that costs memory only where it is written, in small pages."""
    count = math.prod(shape)
    size = max(1, count * np.dtype(dtype).itemsize)
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size >= 2 << 20:
        advise(region, "MADV_NOHUGEPAGE")
    return np.frombuffer(region, dtype, count).reshape(shape)


def in_huge_pages(parts: Iterable[Array], sizes: Sequence[int]) -> list[Array]:
    """Copies of some bytes, each on a cache line. Reading many at once then misses no TLB."""
    starts = [0, *accumulate(size + -size % 64 for size in sizes)]
    region = mmap.mmap(-1, max(1, starts[-1]), flags=mmap.MAP_PRIVATE)
    advise(region, "MADV_HUGEPAGE")
    copies = [np.frombuffer(region, np.uint8, *place) for place in zip(sizes, starts, strict=False)]
    for copy, part in zip(copies, parts, strict=True):
        copy[:] = part
    return copies


def mapped_source(path: Path) -> Array:
    """The bytes of a file of weights, most of which are read only to be packed."""
    with path.open("rb") as file:
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _sources.add(region)
    return np.frombuffer(region, np.uint8)


def release_sources() -> None:
    """Have what was read of them no longer count as resident. Their arrays stay valid."""
    for region in _sources.copy():
        advise(region, "MADV_DONTNEED")


def advise(region: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(getattr(mmap, advice))
