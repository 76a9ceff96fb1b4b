"""The NEON kernels as real Arm code, under qemu, in the Python that `make arm` fetches."""

import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from greenroom.kernels.cpu.builds import BUILDS
from support import kernel_runs as runs
from support.c_builds import STRICT, compile_library, need
from support.on_arm import TRIALS, is_also_run_by_rows

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="an Arm processor runs these kernels itself"
)

ROOT = Path(__file__).parents[3]
ARM = ROOT / ".arm"

# One as on a Raspberry Pi 4, and one as on a Mac or a Graviton.
MACHINES = {
    "neon": ("cortex-a72", "aarch64-linux-gnu-gcc", []),
    "neon_dot": ("neoverse-n1", "clang", ["--target=aarch64-linux-gnu"]),
}


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    need(shutil.which("qemu-aarch64"), "qemu-user")
    need((ARM / "installed").exists(), "Python for Arm (`make arm`)")

    @cache
    def run(name):
        processor, compiler, flags = MACHINES[name]
        folder = tmp_path_factory.mktemp(name)
        flags = [*flags, *BUILDS[name][2], *STRICT]
        library = compile_library(name, folder / "kernels.so", flags, compiler)
        qemu = ["qemu-aarch64", "-cpu", processor, "-L", ARM]
        qemu += ["-E", f"PYTHONPATH={ARM / 'packages'}:{ROOT / 'src'}:{ROOT / 'tests'}"]
        program = [ARM / "usr/bin/python3", "-m", "support.on_arm", name, library, "results.npz"]
        subprocess.run([*qemu, *program], cwd=folder, check=True)
        with np.load(folder / "results.npz") as results:
            return dict(results)

    return run


@pytest.mark.parametrize("name", MACHINES)
def test_a_processor_is_first_offered_the_build_that_suits_it(results_of, name):
    assert results_of(name)["offered"][0] == name


@pytest.mark.parametrize(
    ("name", "mode", "case"), [(name, *trial) for name in TRIALS for trial in TRIALS[name]], ids=str
)
def test_a_kernel_matches_the_reference_in_steps_of_any_size(results_of, name, mode, case):
    results = results_of(name)
    actual = results[f"{mode} {case}"]
    if mode == "byte-kv":
        runs.judge_byte_kv(case, actual)
    else:
        runs.judge(case, actual, runs.EXACT if mode == "f32" else runs.SIXTEEN_BIT)
    if is_also_run_by_rows(mode, case):
        assert results[f"by rows {case}"].tobytes() == actual.tobytes()
