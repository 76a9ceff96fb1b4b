"""This processor's read bandwidth and peak arithmetic, each the best of several tries."""

import ctypes
import timeit

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import abi
from greenroom.kernels.cpu.library import Library, ThreadPool

_SCANNED_BYTES = 512 << 20  # more than a last-level cache
_ROUNDS = 20_000_000  # long enough for the system to give each thread a core


def read_bandwidth(library: Library, threads: int) -> float:
    """Bytes a second. The data is random, or the system could serve many pages from one."""
    data = np.random.default_rng(0).bit_generator.random_raw(_SCANNED_BYTES // 8)
    each = data.nbytes // threads
    times = [_best_time(library, threads, "scan", data, each, streams=n) for n in (1, 4, 8)]
    return each * threads / min(times)


def peak_arithmetic(library: Library, threads: int, number_format: str) -> float:
    """Operations a second, in the instructions that multiply weights of this format."""
    code, halves = abi.FORMATS.index(number_format), np.full(64, 0.5, np.float32)
    operations: int = library.dll.gr_round_operations(code) * _ROUNDS * threads
    return operations / _best_time(library, threads, "multiply", halves, _ROUNDS, format=code)


def _best_time(
    library: Library, threads: int, kernel: str, data: Array, amount: int, **settings: int
) -> float:
    pool, results = ThreadPool(library, threads), np.zeros(threads, np.float32)
    args = abi.Ceiling(data.ctypes.data, amount, results=results.ctypes.data, **settings)
    program = ctypes.pointer(abi.Instruction(library.kernel(kernel), ctypes.addressof(args)))

    def run() -> None:
        library.dll.gr_run(pool.handle, program, 1, None, 0, 0, 0, 0, False)

    return min(timeit.repeat(run, number=1, repeat=5))
