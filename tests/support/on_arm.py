"""Runs the kernels' cases on an Arm build. They are judged outside qemu, where NumPy is fast.

python -m support.on_arm BUILD LIBRARY RESULTS.npz
"""

import sys
from pathlib import Path

import numpy as np

from greenroom.kernels.cpu.library import Library
from greenroom.kernels.cpu.target import CpuTarget
from support import kernel_cases as cases
from support import kernel_runs as runs

MODES = {
    "f32": {"exact": True},
    "auto": {"exact": False},
    "byte-kv": {"exact": True, "byte_kv": True},
}
QUANTISED = [case for case in cases.CASES if "int4" in case.name or "int8" in case.name]
SHORT_ATTENTION = [case for case in cases.ATTENTION if max(case.lengths) < 100]
# The two builds differ only in their products of bytes.
TRIALS = {
    "neon": [("auto", case) for case in QUANTISED],
    "neon_dot": [
        *(("f32", case) for case in cases.CASES),
        *(("auto", case) for case in cases.CASES if case.rounds),
        *(("byte-kv", case) for case in SHORT_ATTENTION),
    ],
}


def is_also_run_by_rows(mode, case):
    is_short_and_causal = case in SHORT_ATTENTION and case.name.startswith("attention")
    return mode == "auto" and (case.name.startswith("linear") or is_short_and_causal)


def main(name, path, output):
    library = Library(name, Path(path))
    targets = {mode: CpuTarget(library, threads=2, **options) for mode, options in MODES.items()}
    results = {"offered": library.dll.gr_instruction_sets().decode().split()}
    for mode, case in TRIALS[name]:
        results[f"{mode} {case}"] = runs.run(targets[mode], case)
        if is_also_run_by_rows(mode, case):
            results[f"by rows {case}"] = runs.run(targets[mode], case, runs.row_by_row(case))
    np.savez(output, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
