"""Builds the CPU kernels: one plain shared library for each instruction set."""

import copy
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

cpu = Path("src/greenroom/kernels/cpu")
recipe = runpy.run_path(str(cpu / "builds.py"))
sources = cpu / "csrc"
machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())


class BuildSideBySide(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True  # on every core

    def build_extension(self, extension: Extension) -> None:
        """The libraries share their sources, so each needs its own folder of objects."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildSideBySide},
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
    ],
)
