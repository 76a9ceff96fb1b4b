"""Finding and loading the compiled kernels that suit this processor."""

import ctypes
import os
import weakref
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Draw

NOT_COMPILED = "the CPU kernels were not compiled; install a C compiler and reinstall greenroom"
_FORCING_VARIABLE = "GREENROOM_CPU_KERNELS"


class NoSuchBuildError(ValueError):
    """The environment asks for kernels that this processor, or this install, lacks."""


class Library:
    """One build of `csrc/`. Calls release the GIL."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.dll = ctypes.CDLL(str(path))
        self.dll.gr_instruction_sets.restype = c_char_p
        self.dll.gr_pool_open.restype = c_void_p
        self.dll.gr_pool_close.argtypes = [c_void_p]
        self.dll.gr_run.argtypes = [*[c_void_p] * 2, c_int, c_void_p, c_int64, *[c_int] * 3, c_bool]
        self.dll.gr_draw.argtypes = [c_void_p, c_int, c_float, c_uint64, c_int, c_float, c_float]
        self.tile_rows = c_int.in_dll(self.dll, "gr_tile_rows").value
        self.few_rows = c_int.in_dll(self.dll, "gr_few_rows").value
        self.sums_in_shorts = name == "avx2"  # see short_tile.h
        self.has_bf16_dot = name in ("avx512_bf16", "amx")
        self.has_amx = name == "amx"  # see amx.h
        self.has_fast_words = name in ("avx2", "avx512_vnni", "avx512_bf16")  # faster than floats
        if self.has_amx:
            _instruction_sets()  # for the permission, however this library was found

    def kernel(self, name: str) -> int:
        return ctypes.addressof(c_void_p.in_dll(self.dll, f"gr_{name}"))

    def draw(self, logits: Array, settings: Draw) -> int:
        logits = np.ascontiguousarray(logits, np.float32)
        if settings.top_k > logits.size:  # ctypes would wrap a huge one round to a small one
            settings = settings._replace(top_k=0)
        token: int = self.dll.gr_draw(logits.ctypes.data, logits.size, *settings)
        return token


class ThreadPool:
    def __init__(self, library: Library, threads: int) -> None:
        self.handle: int = library.dll.gr_pool_open(threads)
        if not self.handle:
            raise MemoryError("could not start the kernels' threads")
        # At exit a daemon thread may still be inside a step, so the pool is left to the OS.
        weakref.finalize(self, library.dll.gr_pool_close, self.handle).atexit = False


@cache
def _load(name: str) -> Library | None:
    spec = find_spec(f"{__package__}._{name}")
    return Library(name, Path(spec.origin)) if spec and spec.origin else None


@cache
def _instruction_sets() -> list[str]:
    """Asked once, since it also gets this process the permission to use AMX."""
    portable = _load("portable")
    return portable.dll.gr_instruction_sets().decode().split() if portable else []


def usable_libraries() -> list[Library]:
    """The installed builds that this processor can run, fastest first."""
    return [library for name in _instruction_sets() if (library := _load(name))]


def forced_build() -> str | None:
    return os.environ.get(_FORCING_VARIABLE) or None


@cache
def best_library() -> Library | None:
    """The fastest, unless the environment names another."""
    usable, forced = {library.name: library for library in usable_libraries()}, forced_build()
    if forced and forced not in usable:
        raise NoSuchBuildError(
            f"{_FORCING_VARIABLE} is {forced!r}, but the builds that can run here are: "
            + (", ".join(usable) or "none")
        )
    return usable[forced] if forced else next(iter(usable.values()), None)
