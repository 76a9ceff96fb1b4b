"""Compiling the C kernels in the ways that an install does not."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from greenroom.kernels.cpu import builds

SOURCES = sorted((Path(builds.__file__).parent / "csrc").glob("*.c"))
SIMDE_HEADERS = Path(__file__).parent / "simde"
STRICT = ["-Wall", "-Werror"]


def need(is_present, tool):
    """A developer's machine may lack a tool. CI installs them all, so there it is an error."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{tool} is not installed")


def compile_library(name, path, flags, compiler="cc"):
    """The build `name` with `flags` in place of its processor's own."""
    need(shutil.which(compiler), compiler)
    macros = builds.BUILDS[name][1]
    options = [*builds.COMMON_FLAGS, *macros, *flags, "-shared", "-fPIC"]
    subprocess.run([compiler, *options, *SOURCES, "-o", path, "-lm", "-lpthread"], check=True)
    return path


def check_syntax(name, compiler):
    need(shutil.which(compiler), compiler)
    _, macros, flags = builds.BUILDS[name]
    options = [*builds.COMMON_FLAGS, *macros, *flags, *STRICT, "-fsyntax-only"]
    subprocess.run([compiler, *options, *SOURCES], check=True)


def compile_with_simde(name, path):
    """The same source, with its intrinsics emulated in plain C."""
    need(shutil.which("cc"), "cc")
    probe = ["cc", "-fsyntax-only", "-include", "simde/simde-common.h", "-xc", os.devnull]
    need(subprocess.run(probe, capture_output=True).returncode == 0, "SIMDe (libsimde-dev)")
    return compile_library(name, path, ["-O1", "-Wno-psabi", f"-I{SIMDE_HEADERS}"])
