"""The GPU as the rest of greenroom sees it. All work but cuBLAS's is queued from this file."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.arrays import Array
from greenroom.kernels.capture import CaptureError
from greenroom.kernels.cuda import probe
from greenroom.kernels.cuda.cublas import CublasProduct
from greenroom.kernels.cuda.source import Kernel

# A device-wide wait on any thread spoils a capture, and ONNX Runtime makes them. Whatever may
# wait in that way holds this lock, and so does a capture.
CAPTURE_LOCK = threading.RLock()

DEVICE_ERRORS = (RuntimeError, MemoryError)  # CuPy's errors are all one of these, as are ours


@dataclass(frozen=True)
class DeviceMatrix:
    """Rows in device memory. It slices like a NumPy matrix, without steps."""

    address: int
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    pitch: int  # bytes from one row to the next
    owner: object  # frees the memory when it dies

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "DeviceMatrix":
        down, across = key if isinstance(key, tuple) else (key, slice(None))
        rows, columns = range(self.shape[0])[down], range(self.shape[1])[across]
        address = self.address + rows.start * self.pitch + columns.start * self.dtype.itemsize
        return DeviceMatrix(address, (len(rows), len(columns)), self.dtype, self.pitch, self.owner)


Matrix = Array | DeviceMatrix


def address_of(matrix: Matrix) -> int:
    return matrix.address if isinstance(matrix, DeviceMatrix) else matrix.ctypes.data


def _pitch_of(matrix: Matrix) -> int:
    return matrix.pitch if isinstance(matrix, DeviceMatrix) else matrix.strides[0]


class Device:
    """One stream on the first visible GPU, which under Ray is the one that the actor was given.

    Work is queued in order, and is done only after `wait`.
    """

    def __init__(self) -> None:
        self._cupy = probe.cupy()
        self._cuda, self._runtime = self._cupy.cuda, self._cupy.cuda.runtime
        self.description = probe.describe_gpus()[0]
        self.processors: int = self._runtime.getDeviceProperties(0)["multiProcessorCount"]
        self._stream = self._cuda.Stream(non_blocking=True)
        self._functions: dict[Kernel, Any] = {}

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = self._runtime.memGetInfo()
        return free, total

    def empty(self, shape: tuple[int, int], dtype: DTypeLike) -> DeviceMatrix:
        """Not from CuPy's pool, so that what is freed here is free for ONNX Runtime too."""
        dtype = np.dtype(dtype)
        memory = self._cuda.Memory(max(1, math.prod(shape) * dtype.itemsize))
        return DeviceMatrix(memory.ptr, shape, dtype, shape[1] * dtype.itemsize, memory)

    def zeros(self, shape: tuple[int, int], dtype: DTypeLike) -> DeviceMatrix:
        matrix = self.empty(shape, dtype)
        self._runtime.memsetAsync(matrix.address, 0, shape[0] * matrix.pitch, self._stream.ptr)
        return matrix

    def pinned_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Host memory that the GPU can copy by itself, while the host goes on."""
        count = math.prod(shape)
        memory = self._cuda.alloc_pinned_memory(max(1, count * np.dtype(dtype).itemsize))
        array = np.frombuffer(memory, dtype, count)
        array.view(np.uint8).fill(0)
        return array.reshape(shape)

    def fill(self, matrix: DeviceMatrix, make: Callable[[], Array]) -> None:
        self.copy(matrix, make())
        self.wait()

    def put(self, array: Array) -> DeviceMatrix:
        array = np.ascontiguousarray(np.atleast_2d(array))
        matrix = self.empty(array.shape, array.dtype)
        self.fill(matrix, lambda: array)
        return matrix

    def copy(self, destination: Matrix, source: Matrix) -> None:
        """Between two matrices of one shape that do not overlap. Either may be on the host."""
        runtime, stream = self._runtime, self._stream.ptr
        height, width = source.shape[0], source.shape[1] * source.dtype.itemsize
        if not height * width:
            return
        to, start = address_of(destination), address_of(source)
        to_pitch, pitch = _pitch_of(destination), _pitch_of(source)
        if height == 1 or to_pitch == pitch == width:
            runtime.memcpyAsync(to, start, height * width, runtime.memcpyDefault, stream)
        else:
            area = (width, height, runtime.memcpyDefault)
            runtime.memcpy2DAsync(to, to_pitch, start, pitch, *area, stream)

    def wait(self) -> None:
        self._stream.synchronize()

    def mark(self) -> Callable[[], None]:
        """What waits for the work that is queued by now, and for no later work."""
        event = self._cuda.Event(disable_timing=True)
        event.record(self._stream)
        wait: Callable[[], None] = event.synchronize
        return wait

    def function(self, kernel: Kernel) -> Any:
        """The compiled kernel, to call within `launching`."""
        if kernel not in self._functions:
            self._functions[kernel] = self._load(kernel)
        return self._functions[kernel]

    def _load(self, kernel: Kernel) -> Any:
        if kernel.name == "cublas":
            return CublasProduct(self._cuda, kernel)
        function = probe.compiled(kernel)
        if not kernel.shared_bytes:
            return function
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
        return partial(function, shared_mem=kernel.shared_bytes)

    @contextmanager
    def launching(self) -> Iterator[None]:
        with self._stream:
            yield

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Record what `launch` queues as a CUDA graph, and return what replays it.

        `launch` may only launch kernels that are already compiled.
        """
        stream = self._stream
        try:
            with CAPTURE_LOCK, stream:
                stream.begin_capture()
                try:
                    launch()
                finally:  # a stream that is left capturing can do nothing else
                    graph = stream.end_capture()
        except DEVICE_ERRORS as error:
            raise CaptureError(str(error.__context__ or error)) from error
        return lambda: graph.launch(stream)


class DryRun(Device):
    """Counts the memory that a load would take on `device`. It takes none, and packs no weight."""

    def __init__(self, device: Device) -> None:
        self.processors = device.processors
        self.nbytes = 0

    def empty(self, shape: tuple[int, int], dtype: DTypeLike) -> DeviceMatrix:
        pitch = shape[1] * np.dtype(dtype).itemsize
        self.nbytes += shape[0] * pitch
        return DeviceMatrix(0, shape, np.dtype(dtype), pitch, object())

    def zeros(self, shape: tuple[int, int], dtype: DTypeLike) -> DeviceMatrix:
        return self.empty(shape, dtype)

    def pinned_zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def fill(self, matrix: DeviceMatrix, make: Callable[[], Array]) -> None:
        pass
