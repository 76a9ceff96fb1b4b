"""cuBLAS's product of 16-bit operands into float32 sums, called as a kernel is."""

import weakref
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda.source import Kernel

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)  # it takes them by address


class CublasProduct:
    def __init__(self, cuda: Any, kernel: Kernel) -> None:
        try:
            self._cublas = cuda.cublas
        except ImportError as error:
            raise RuntimeError(f"cuBLAS cannot be loaded: {error}") from error
        is_bfloat = kernel == Kernel.of("cublas", Weight="bfloat16")
        self._operand = cuda.runtime.CUDA_R_16BF if is_bfloat else cuda.runtime.CUDA_R_16F
        self._sum = cuda.runtime.CUDA_R_32F
        self._handle = self._cublas.create()
        weakref.finalize(self, self._cublas.destroy, self._handle).atexit = False

    def __call__(self, grid: object, block: object, args: tuple[Array, ...]) -> None:
        """On the current stream. Its matrices are column-major, so it makes weights' times x."""
        cublas, (step, weights, x, sums) = self._cublas, (arg[0] for arg in args)
        depth = int(weights["line_bytes"]) // 2  # both are padded with zeros
        cublas.gemmEx(
            self._handle,
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
            *(int(weights["lines"]), int(step["rows"]), depth),
            _ONE.ctypes.data,
            *(int(weights["data"]), self._operand, depth),
            *(int(x["data"]), self._operand, int(x["line_bytes"]) // 2),
            _ZERO.ctypes.data,
            *(int(sums["data"]), self._sum, int(sums["stride"])),
            *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
        )
