"""Host memory for the kernels."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.arrays import Array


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


def advise(region: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(getattr(mmap, advice))
