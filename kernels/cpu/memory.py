"""Host memory for the kernels."""

import contextlib
import math
import mmap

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


def advise(region: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(getattr(mmap, advice))
