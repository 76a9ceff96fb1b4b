"""Giving the memory of a large request back to the system, which glibc is slow to do."""

import ctypes
import sys
import threading
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 << 20
_DELAY_SECONDS = 0.5

_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim_is_due = threading.Lock()


def return_large_blocks() -> None:
    """Left to itself, it keeps twice the largest block that it has seen, for every thread."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)


def trim_soon() -> None:
    """For small blocks, once their request has gone. One trim serves all who ask meanwhile."""
    if hasattr(_libc, "malloc_trim") and _trim_is_due.acquire(blocking=False):
        threading.Timer(_DELAY_SECONDS, _trim).start()


def _trim() -> None:
    _trim_is_due.release()
    _libc.malloc_trim(0)
