"""This processor's read bandwidth and peak arithmetic, each the best of several tries."""

import ctypes
import timeit

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import abi
from greenroom.kernels.cpu.library import Library, ThreadPool, forced_build, usable_libraries

_SCANNED_BYTES = 512 << 20  # more than a last-level cache
_ROUNDS = 20_000_000  # long enough for the system to give each thread a core
_MOST_OPERATIONS = 1 << 37  # for matrix instructions, whose rounds are long


def read_bandwidth(library: Library, threads: int) -> float:
    """Bytes a second. The data is random, or the system could serve many pages from one."""
    data = np.random.default_rng(0).bit_generator.random_raw(_SCANNED_BYTES // 8)
    each = data.nbytes // threads
    times = [_best_time(library, threads, "scan", data, each, streams=n) for n in (1, 4, 8)]
    return each * threads / min(times)


def peak_arithmetic(library: Library, threads: int, bits: int) -> float:
    """Operations a second, in the processor's best instruction for numbers of `bits`.

    It need not be one that the kernels use, but a build that was forced is held to its own.
    """
    is_free, halves, rates = not forced_build(), np.full(64, 0.5, np.float32), []
    for build in usable_libraries()[:2] if is_free else [library]:  # the second may have bfloat16
        for number in range(ctypes.c_int.in_dll(build.dll, "gr_instruction_count").value):
            if operations := build.dll.gr_round_operations(number, bits, is_free):
                rounds = min(_ROUNDS, _MOST_OPERATIONS // operations)
                seconds = _best_time(build, threads, "multiply", halves, rounds, instruction=number)
                rates.append(operations * rounds * threads / seconds)
    return float(max(rates))


def _best_time(
    library: Library, threads: int, kernel: str, data: Array, amount: int, **settings: int
) -> float:
    pool, results = ThreadPool(library, threads), np.zeros(threads, np.float32)
    args = abi.Ceiling(data.ctypes.data, amount, results=results.ctypes.data, **settings)
    program = ctypes.pointer(abi.Instruction(library.kernel(kernel), ctypes.addressof(args)))

    def run() -> None:
        library.dll.gr_run(pool.handle, program, 1, None, 0, 0, 0, 0, False)

    return min(timeit.repeat(run, number=1, repeat=5))
