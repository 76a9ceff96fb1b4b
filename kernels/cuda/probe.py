"""Whether this process can run the CUDA target, and on what."""

import ctypes
import importlib
import os
from typing import Any

from greenroom.kernels.cuda.source import Kernel

MIN_CAPABILITY = (8, 0)  # bfloat16 and tf32 tensor cores
INSTALL_HINT = "pip install 'greenroom[cuda]'"


def cupy() -> Any:
    """Imported on demand: it is optional, and takes a second."""
    return importlib.import_module("cupy")


def compiled(kernel: Kernel) -> Any:
    """CuPy keeps its binary on disk."""
    function = cupy().RawKernel(kernel.source(), kernel.name)
    try:
        function.compile()
    except cupy().cuda.compiler.CompileException as error:
        raise RuntimeError(f"NVRTC cannot compile {kernel}: {error}") from error
    return function


def why_unavailable() -> str | None:
    """What is missing, or None if the first visible GPU can run the kernels."""
    if not has_driver():
        return "no NVIDIA driver is installed"
    try:
        if not (gpus := _gpus()):
            return "no GPU is visible"
        if (gpus[0]["major"], gpus[0]["minor"]) < MIN_CAPABILITY:
            return f"{_describe(gpus[0])} is too old: greenroom needs compute capability 8.0"
        cupy().cuda.runtime.memGetInfo()  # fails on a card that is taken, or after a crash
        compiled(Kernel.of("feed"))  # beside NVRTC, CuPy needs the toolkit's headers for that
    except ModuleNotFoundError:
        return f"CuPy is not installed: {INSTALL_HINT}"
    except (ImportError, RuntimeError, OSError) as error:
        return f"CUDA does not work: {' '.join(str(error).split())[:300]}"
    return None


def describe_gpus() -> list[str]:
    """One line for each GPU that CuPy can see."""
    return [_describe(gpu) for gpu in _gpus_if_any()]


def card_sizes() -> list[int]:
    """In bytes. Asking opens no context, so it takes nothing of a card."""
    return [gpu["totalGlobalMem"] for gpu in _gpus_if_any()]


def has_gpu() -> bool:
    """Whether there is a GPU to try."""
    return has_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def has_driver() -> bool:
    """Cheap, so that a machine without a GPU never pays for importing CuPy."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _gpus() -> list[dict[str, Any]]:
    runtime = cupy().cuda.runtime
    return [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]


def _gpus_if_any() -> list[dict[str, Any]]:
    try:
        return _gpus() if has_driver() else []
    except (ImportError, RuntimeError, OSError):
        return []


def _describe(gpu: dict[str, Any]) -> str:
    memory = gpu["totalGlobalMem"] / 2**30
    return f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']}, {memory:.0f} GiB)"
