"""The builds themselves: which are chosen, clang's opinion of them, and one under sanitizers."""

import os
import platform
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import support
from greenroom.kernels.cpu.builds import BUILDS
from greenroom.kernels.cpu.library import best_library, usable_libraries
from greenroom.pipeline.backends.select import open_decoder
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.reader import read_package
from support.c_builds import check_syntax, compile_library, need

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use Linux's tools")

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEEDED_FEATURES = {
    "portable": set(),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "amx": _AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_int8", "amx_bf16"},
    "neon_dot": {"asimd", "asimddp"},
    "neon": {"asimd"},
}


def test_the_usable_builds_are_those_that_linux_reports_features_for():
    features = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    names = [library.name for library in usable_libraries()]
    assert set(names) == {name for name in BUILDS if NEEDED_FEATURES[name] <= features}
    assert names[-1] == "portable"


@pytest.mark.skipif(usable_libraries()[0].name != "amx", reason="this processor has no AMX")
def test_the_next_build_serves_if_linux_refuses_amx():
    """It does so where a stack for signals is too small to hold AMX's registers."""
    program = """
import ctypes
from greenroom.kernels.cpu.library import best_library
stack = ctypes.create_string_buffer(6000)
ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)
print(best_library().name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "avx512_vnni\n"


@pytest.fixture
def force_build(monkeypatch):
    best_library.cache_clear()
    yield partial(monkeypatch.setenv, "GREENROOM_CPU_KERNELS")
    best_library.cache_clear()


def test_the_environment_can_force_a_slower_build(force_build):
    force_build("portable")
    assert best_library().name == "portable"


def test_a_build_that_cannot_run_is_refused_by_name(force_build, tiny_llama):
    force_build("avx3")
    with pytest.raises(InputError, match=r"GREENROOM_CPU_KERNELS is 'avx3'.*portable"):
        open_decoder(read_package(tiny_llama), EngineOptions(device="cpu"))


@pytest.mark.parametrize("name", [name for name in BUILDS if BUILDS[name][0] == platform.machine()])
def test_clang_has_no_warning_about_any_build(name):
    check_syntax(name, "clang")


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    runtime = subprocess.getoutput("cc -print-file-name=libasan.so")
    need(Path(runtime).is_absolute(), "GCC's AddressSanitizer")
    name = best_library().name
    flags = [*BUILDS[name][2], "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    path = compile_library(name, tmp_path_factory.mktemp("asan") / "sanitized.so", flags)
    environment = os.environ | {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(Path(support.__file__).parents[1]),
    }

    def run(*options):
        command = [sys.executable, "-m", "support.sanitized", name, path, *options]
        return subprocess.run(
            command, cwd=path.parent, env=environment, capture_output=True, text=True, timeout=300
        )

    return run


def test_no_kernel_leaves_its_buffers(run_sanitized):
    result = run_sanitized()
    assert result.returncode == 0, result.stderr


def test_the_sanitizer_would_notice_one_float_too_many(run_sanitized):
    assert "heap-buffer-overflow" in run_sanitized("overrun").stderr


@pytest.mark.parametrize("library", usable_libraries(), ids=lambda library: library.name)
def test_no_vector_operation_is_left_as_a_call(library):
    """One that is costs an inner loop two thirds of its speed, and changes no result."""
    built = Path(library.dll._name)
    headers = "".join((built.parent / "csrc" / name).read_text() for name in ("simd.h", "dots.h"))
    operations = set(re.findall(r"INLINE \w+ (\w+)\(", headers))
    symbols = {word.decode() for word in re.findall(rb"(?<=\0)\w+", built.read_bytes())}
    assert "dot_words" in operations
    assert operations & symbols == set()
