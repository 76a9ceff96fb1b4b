"""Runs the kernel cases on a build with AddressSanitizer, whose runtime must be preloaded.

python -m support.sanitized BUILD LIBRARY [overrun]
"""

import sys
from pathlib import Path

import numpy as np

from greenroom.kernels.cpu import memory
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.kernels.draw import Draw
from support import kernel_cases as cases
from support import kernel_runs as runs


def main(name, path, overrun=False):
    memory.untouched_zeros = np.zeros  # the sanitizer guards the ends of malloc's blocks alone
    library = Library(name, Path(path))
    if overrun:
        logits = np.zeros(1001, np.float32)
        library.dll.gr_draw(logits.ctypes.data, logits.size + 1, *Draw())
    for exact, tolerance in ((True, runs.EXACT), (False, runs.SIXTEEN_BIT)):
        target = CpuTarget(library, threads=2, exact=exact)
        for case in cases.CASES:
            runs.check(target, case, tolerance)
            runs.run(target, case, [[runs.Span(0, 0, 1)]] * 2)  # the second reads in streams
    for rows in (1, 8, 37):
        runs.check(target, cases.linear(rows, 67, [45], cases.ROUNDED), 0.03)
    for case in cases.ATTENTION:
        runs.run(CpuTarget(library, threads=2, exact=True, byte_kv=True), case)
    for size in range(1, 40):
        logits = np.linspace(0, 1, size, dtype=np.float32)
        assert 0 <= library.draw(logits, Draw(1, size, top_k=7, top_p=0.6, min_p=0.1)) < size


if __name__ == "__main__":
    main(*sys.argv[1:])
