"""Where a decoder's KV lies between runs of ONNX Runtime: on the host, or on the GPU."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.memory import untouched_zeros
from greenroom.kernels.cuda.device import Device, DeviceMatrix, Matrix


def to_numpy(value: Any, dtype: np.dtype[Any]) -> Array:
    """An OrtValue that is on the host."""
    if dtype.isbuiltin == 1:
        array: Array = value.numpy()
        return array
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())  # such as bfloat16
    return np.frombuffer(data, dtype).reshape(value.shape())


class HostMemory:
    ort_device = "cpu"

    def zeros(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Matrix:
        return untouched_zeros(shape, dtype)

    def adopt(self, value: Any, dtype: np.dtype[Any], shape: tuple[int, int]) -> Matrix:
        return to_numpy(value, dtype).reshape(shape)

    def copy(self, destination: Any, source: Matrix) -> None:
        destination[:] = source

    def wait(self) -> None:
        """Host copies are done when they return."""


class CudaMemory(Device):
    """Its copies are on a stream that ONNX Runtime knows nothing of, so `wait` before a run."""

    ort_device = "cuda"

    def adopt(self, value: Any, dtype: np.dtype[Any], shape: tuple[int, int]) -> Matrix:
        return DeviceMatrix(value.data_ptr(), shape, dtype, shape[1] * dtype.itemsize, value)


@dataclass(frozen=True)
class Kv:
    """A tensor of [1, heads, tokens, size], held as a matrix with one row a head."""

    matrix: Matrix
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.matrix.shape[0], len(self), self.size

    def __len__(self) -> int:
        return int(self.matrix.shape[1]) // self.size

    def tokens(self, first: int, count: int) -> Matrix:
        return self.matrix[:, first * self.size : (first + count) * self.size]
