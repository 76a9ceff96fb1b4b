"""`cupy.cuda.cublas`, as far as greenroom uses it: NumPy's product, on the chip's memory."""

import ctypes

import ml_dtypes
import numpy as np

_DTYPES = {0: np.dtype(np.float32), 2: np.dtype(np.float16), 14: np.dtype(ml_dtypes.bfloat16)}


class Cublas:
    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_GEMM_DEFAULT = -1

    def __init__(self, gpu):
        self._gpu = gpu
        self.edit_result = lambda result: result  # for a test to break it with

    def create(self):
        self._gpu.outside_capture("cublas handle")
        return id(self)

    def destroy(self, handle):
        assert handle == id(self)

    def gemmEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype,
        ldc, computeType, algo,
    ):  # fmt: skip
        """C = alpha op(A) op(B) + beta C, all column-major. CuPy sets the current stream."""
        gpu = self._gpu
        gpu.outside_capture("cublas")
        if handle != id(self) or computeType != self.CUBLAS_COMPUTE_32F or Atype != Btype:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        a_shape, b_shape = (k, m) if transa else (m, k), (n, k) if transb else (k, n)
        if lda < a_shape[0] or ldb < b_shape[0] or ldc < m:
            raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
        alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))

        def read(address, code, shape, leading):
            dtype, (height, width) = _DTYPES[code], shape
            data = gpu.chip.read(address, ((width - 1) * leading + height) * dtype.itemsize)
            strides = dtype.itemsize, leading * dtype.itemsize
            return np.ndarray(shape, dtype, data, strides=strides).astype(np.float32)

        def multiply():
            a, b = read(A, Atype, a_shape, lda), read(B, Btype, b_shape, ldb)
            result = alpha * (a.T if transa else a) @ (b.T if transb else b)
            if beta:
                result += beta * read(C, Ctype, (m, n), ldc)
            for number, column in enumerate(self.edit_result(result).astype(_DTYPES[Ctype]).T):
                gpu.chip.write(C + number * ldc * column.itemsize, column.tobytes())

        gpu.current.stream.enqueue(multiply)
