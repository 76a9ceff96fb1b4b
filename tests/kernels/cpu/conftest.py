import pytest

from greenroom.kernels.cpu.builds import BUILDS
from greenroom.kernels.cpu.library import Library, usable_libraries
from support.c_builds import compile_with_simde


# avx512_vnni has no code of its own: it is avx512_bf16 less one product.
@pytest.fixture(scope="session", params=[name for name in BUILDS if name != "avx512_vnni"])
def library(request, tmp_path_factory):
    """Each instruction set: as installed if this processor has it, and otherwise emulated."""
    name = request.param
    installed = {library.name: library for library in usable_libraries()}
    if name in installed:
        return installed[name]
    return Library(name, compile_with_simde(name, tmp_path_factory.mktemp(name) / "emulated.so"))
