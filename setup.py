"""Builds the CPU kernels: one plain shared library for each instruction set."""

import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup

cpu = Path("src/greenroom/kernels/cpu")
recipe = runpy.run_path(str(cpu / "builds.py"))
sources = cpu / "csrc"
machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())

setup(
    ext_modules=[
        Extension(
            f"greenroom.kernels.cpu._{name}",
            sources=sorted(map(str, sources.glob("*.c"))),
            depends=sorted(map(str, sources.glob("*.h"))),
            extra_compile_args=[*recipe["COMMON_FLAGS"], *macros, *flags, "-g0"],
            libraries=["m", "pthread"],
            optional=True,  # without a compiler greenroom still runs, on ONNX Runtime
        )
        for name, (architecture, macros, flags) in recipe["BUILDS"].items()
        if architecture in (None, machine)
    ]
)
