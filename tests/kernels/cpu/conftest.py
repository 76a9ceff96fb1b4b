import pytest

from greenroom.kernels.cpu.builds import BUILDS
from greenroom.kernels.cpu.library import Library, usable_libraries
from support.c_builds import STRICT, compile_library, compile_with_simde

INSTALLED = {library.name: library for library in usable_libraries()}
EMULATED = [name for name in BUILDS if BUILDS[name][0] == "x86_64"]  # Arm's run under qemu
# avx512_vnni has no code of its own: it is avx512_bf16 less one product.
NAMES = [name for name in BUILDS if name in [*INSTALLED, *EMULATED] and name != "avx512_vnni"]


@pytest.fixture(scope="session", params=[*NAMES, "clang"])
def library(request, tmp_path_factory):
    """Each instruction set, as installed or else emulated; and this processor's best, by clang."""
    name = request.param
    if name in INSTALLED:
        return INSTALLED[name]
    path = tmp_path_factory.mktemp(name) / "kernels.so"
    if name == "clang":
        best = next(iter(INSTALLED))
        return Library(best, compile_library(best, path, [*BUILDS[best][2], *STRICT], "clang"))
    return Library(name, compile_with_simde(name, path))
