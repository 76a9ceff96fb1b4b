"""The few CuPy calls that greenroom makes, on an emulated chip, and at least as strict.

A stream does nothing until someone waits for it, so a missing wait gives stale data. A capture
freezes the bytes of every argument, and is spoilt by allocating, compiling, copying or waiting.
"""

import ctypes
import math
import re
import threading
import weakref
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

from standin.chip import CompileError
from standin.cublas import Cublas
from standin.signature import Signature

_MEMCPY_DEFAULT = 4
_MOST_SHARED_BYTES = 99 << 10  # of a block on sm_86, sm_89 and sm_120


class StandIn:
    """Stands for the module `cupy`. `counts` tallies what it was asked to do."""

    def __init__(self, chip, *, memory=1 << 30, processors=4, capability=(9, 0)):
        self.chip = chip
        self.counts = Counter()
        self.edit_source = lambda source: source  # for a test to break a kernel with
        self.properties = {
            "name": b"Emulated GPU",
            "major": capability[0],
            "minor": capability[1],
            "totalGlobalMem": memory,
            "multiProcessorCount": processors,
        }
        self.allocations = {}  # address: size
        self.pinned = weakref.WeakValueDictionary()
        self.streams = weakref.WeakSet()
        self.current = threading.local()
        self.lock = threading.RLock()
        self.unreachable = deque()  # the collector may strike in the middle of a command

        self.RawKernel = partial(RawKernel, self)
        self.cuda = SimpleNamespace(
            Memory=partial(Memory, self),
            Stream=partial(Stream, self),
            Event=Event,
            alloc_pinned_memory=self.alloc_pinned_memory,
            runtime=Runtime(self),
            cublas=Cublas(self),
            compiler=SimpleNamespace(CompileException=CompileError),
        )

    def alloc_pinned_memory(self, size):
        self.outside_capture("allocation")
        memory = ctypes.create_string_buffer(b"\xff" * size, size)
        self.pinned[ctypes.addressof(memory)] = memory
        return memory

    def outside_capture(self, action):
        self.counts[action] += 1
        for stream in list(self.streams):
            stream.forbid_in_capture(action)

    def free_bytes(self):
        with self.lock:
            while self.unreachable:
                for stream in list(self.streams):  # cudaFree waits for the device
                    stream.drain()
                address = self.unreachable.popleft()
                del self.allocations[address]
                self.chip.free(address)
            return self.properties["totalGlobalMem"] - sum(self.allocations.values())

    def place_of(self, address):
        if any(0 <= address - start < size for start, size in self.allocations.items()):
            return "device"
        is_pinned = any(0 <= address - start < len(b) for start, b in list(self.pinned.items()))
        return "pinned" if is_pinned else "pageable"


class Memory:
    def __init__(self, gpu, size):
        gpu.outside_capture("allocation")
        with gpu.lock:
            if size > gpu.free_bytes():
                raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
            self.ptr = gpu.chip.allocate(size)
            gpu.allocations[self.ptr] = size
        weakref.finalize(self, gpu.unreachable.append, self.ptr)


class Runtime:
    memcpyDefault = _MEMCPY_DEFAULT
    CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF = 0, 2, 14

    def __init__(self, gpu):
        self._gpu = gpu

    def getDeviceCount(self):
        return 1

    def getDeviceProperties(self, device):
        return [self._gpu.properties][device]

    def memGetInfo(self):
        if not self._gpu.chip.is_running:
            raise RuntimeError("cudaErrorIllegalAddress")
        return self._gpu.free_bytes(), self._gpu.properties["totalGlobalMem"]

    def deviceSynchronize(self):
        for stream in list(self._gpu.streams):
            stream.synchronize()

    def memsetAsync(self, ptr, value, size, stream):
        self._gpu.outside_capture("memset")
        self._stream(stream).enqueue(partial(self._gpu.chip.write, ptr, bytes([value]) * size))

    def memcpyAsync(self, dst, src, size, kind, stream):
        self.memcpy2DAsync(dst, size, src, size, size, 1, kind, stream)

    def memcpy2DAsync(self, dst, dpitch, src, spitch, width, height, kind, stream):
        gpu, stream = self._gpu, self._stream(stream)
        if kind != _MEMCPY_DEFAULT or width > min(dpitch, spitch):
            raise RuntimeError("cudaErrorInvalidValue: invalid argument")
        start, end = gpu.place_of(src), gpu.place_of(dst)
        gpu.outside_capture(
            "upload" if start != "device" else "copy" if end == start else "download"
        )
        read = gpu.chip.read if start == "device" else ctypes.string_at

        def read_rows():
            return [read(src + row * spitch, width) for row in range(height)]

        def copy(staged):
            for row, data in enumerate(staged or read_rows()):
                if end == "device":
                    gpu.chip.write(dst + row * dpitch, data)
                else:
                    ctypes.memmove(dst + row * dpitch, data, width)

        # CUDA stages pageable memory before it returns, and reads pinned memory when it gets there.
        stream.enqueue(partial(copy, start == "pageable" and read_rows()))
        if end == "pageable":
            stream.drain()

    def _stream(self, ptr):
        [stream] = (stream for stream in list(self._gpu.streams) if stream.ptr == ptr)
        return stream


class Stream:
    def __init__(self, gpu, null=False, non_blocking=False):
        if null or not non_blocking:
            raise RuntimeError("the default stream would join in, and spoil a capture")
        self.ptr = id(self)
        self.enqueued = 0
        self._gpu = gpu
        self._queue = deque()
        self._recording = None
        self._spoilt = False
        gpu.streams.add(self)

    def __enter__(self):
        self._gpu.current.stream = self
        return self

    def __exit__(self, *exception):
        self._gpu.current.stream = None

    def synchronize(self):
        self.forbid_in_capture("wait")
        self.drain()

    def begin_capture(self, mode=None):
        self.forbid_in_capture("nested capture")
        self._gpu.counts["capture"] += 1
        self._recording, self._spoilt = [], False

    def end_capture(self):
        recording, self._recording = self._recording, None
        if recording is None or self._spoilt:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return Graph(self._gpu, recording)

    def forbid_in_capture(self, action):
        if self._recording is not None:
            self._spoilt = True
            raise RuntimeError(f"cudaErrorStreamCaptureUnsupported: {action} during a capture")

    def enqueue(self, work):
        if self._recording is not None:
            self._recording.append(work)
        else:
            self._queue.append(work)
            self.enqueued += 1

    def drain(self, until=math.inf):
        with self._gpu.lock:
            while self._queue and self.enqueued - len(self._queue) < until:
                self._queue.popleft()()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._wait = lambda: None

    def record(self, stream=None):
        stream.forbid_in_capture("event")
        self._wait = partial(stream.drain, stream.enqueued)

    def synchronize(self):
        self._wait()


class Graph:
    """It holds the launches' bytes, and no memory."""

    def __init__(self, gpu, launches):
        self._gpu = gpu
        self.launches = launches

    def launch(self, stream=None):
        self._gpu.outside_capture("graph launch")
        self._gpu.counts["replayed kernel"] += len(self.launches)
        for launch in self.launches:
            stream.enqueue(launch)


class RawKernel:
    def __init__(self, gpu, code, name):
        self._gpu = gpu
        self._source = gpu.edit_source(code)
        self._signature = Signature(self._source, name)
        self._entry = None
        used = re.search(r"#define SHARED_BYTES (\d+)", code)
        self._shared_bytes = int(used[1]) if used else 0
        self.max_dynamic_shared_size_bytes = 48 << 10

    def compile(self, log_stream=None):
        self._gpu.outside_capture("compilation")
        with self._gpu.lock:
            self._entry = self._gpu.chip.load(self._source, self._signature.name)

    def __call__(self, grid, block, args, **kwargs):
        gpu, shared = self._gpu, kwargs.pop("shared_mem", 0)
        granted = min(self.max_dynamic_shared_size_bytes, _MOST_SHARED_BYTES)
        if kwargs or not self._shared_bytes <= shared <= granted:
            raise RuntimeError(f"CUDA_ERROR_INVALID_VALUE: {shared} bytes of shared memory")
        if not isinstance(grid, tuple) or not isinstance(block, tuple):
            raise TypeError("the grid and the block are tuples")
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        threads = math.prod(block)
        if min(grid) < 1 or max(grid[1:]) > 65535 or not 0 < threads <= 1024 or threads % 32:
            raise RuntimeError(f"CUDA_ERROR_INVALID_VALUE: grid {grid}, block {block}")
        stream = getattr(gpu.current, "stream", None)
        if stream is None:
            raise RuntimeError("a launch on the default stream is not ordered with the others")
        arguments = self._signature.pack(args)
        if self._entry is None:
            self.compile()
        gpu.counts["kernel"] += 1
        stream.enqueue(partial(gpu.chip.launch, self._entry, grid, block, arguments))
