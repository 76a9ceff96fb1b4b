"""The CPU target for a package."""

from greenroom.kernels.cpu.library import NOT_COMPILED, NoSuchBuildError, best_library
from greenroom.kernels.cpu.target import CpuTarget
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.packed import packed_folder
from greenroom.pipeline.package.spec import PipelineSpec


def cpu_target(
    spec: PipelineSpec, *, threads: int, exact: bool, in_words: bool = False, byte_kv: bool = False
) -> CpuTarget:
    try:
        library = best_library()
    except NoSuchBuildError as error:
        raise InputError(str(error)) from None
    if library is None:
        raise DeclinedError(NOT_COMPILED)
    return CpuTarget(
        library,
        threads=threads,
        exact=exact,
        in_words=in_words,
        byte_kv=byte_kv,
        packed_folder=packed_folder(spec),
    )
