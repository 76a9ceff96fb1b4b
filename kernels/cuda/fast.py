"""The kernels on tensor cores, each of which a plainer one can stand in for.

The tests' emulator could share a mistake with such a kernel, about a fragment's layout say. So one
that fails the check at load gives way, and the model keeps the GPU.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from greenroom.kernels.cuda.device import DEVICE_ERRORS

# Each by its `Kernel.name`, with what binding takes in its place.
PLAIN_KERNELS = {
    "gemm": "gemv",
    "staged_gemm": "gemv",
    "cublas": "staged_gemm",
    "staged_experts": "experts_gemv",
    "attend_prompt": "attend",
    "delta_chunks": "delta_rule",
}


class FastKernelError(RuntimeError):
    def __init__(self, kernel: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.kernel = kernel


class FastKernels:
    """Those that binding may use. None of them is `exact`."""

    def __init__(self, *, exact: bool) -> None:
        self._usable = set() if exact else set(PLAIN_KERNELS)

    def __contains__(self, kernel: str) -> bool:
        return kernel in self._usable

    def give_up(self, kernel: str) -> None:
        """It holds for the executors that are loaded from now on."""
        self._usable.remove(kernel)


@contextmanager
def blaming(kernels: Collection[str]) -> Iterator[None]:
    """What goes wrong with these kernels is put down to a fast one, if there is one among them."""
    try:
        yield
    except FastKernelError:
        raise
    except DEVICE_ERRORS as error:
        for suspect in PLAIN_KERNELS:
            if suspect in kernels:
                raise FastKernelError(suspect, error) from error
        raise
