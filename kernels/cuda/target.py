"""A plan on a GPU: one upload, then kernels or one graph launch, then one download."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi, tiling
from greenroom.kernels.cuda.binding import Binder, page_numbers
from greenroom.kernels.cuda.device import Device, DeviceMatrix, DryRun
from greenroom.kernels.cuda.fast import FastKernels, blaming
from greenroom.kernels.cuda.source import Kernel
from greenroom.kernels.cuda.weights import Weights
from greenroom.kernels.executor import Executor, Replay, as_words
from greenroom.kernels.kv_formats import KvFormats, kv_formats, usual_kv
from greenroom.kernels.plan import Cache, CacheGroup, Op, Ops, Plan, Rows
from greenroom.kernels.step import PADDING, Extent, Segment, record_dtype
from greenroom.kernels.storage import Capacity


class CudaTarget:
    """`exact` keeps KV and all arithmetic in float32, and so leaves the tensor cores idle.

    `byte_kv` keeps KV in 8 bits all the same.
    """

    device = "cuda"
    runs_ahead = True

    def __init__(self, *, exact: bool, byte_kv: bool = False) -> None:
        self.gpu = Device()
        self.fast = FastKernels(exact=exact)
        self._kv_dtype = usual_kv(exact=exact, byte_kv=byte_kv)
        self.description = self.gpu.description
        self.named_weights: dict[Hashable, DeviceMatrix] = {}

    def block_bytes(self, plan: Plan, group: CacheGroup) -> int:
        formats = kv_formats(plan, self._kv_dtype)
        return sum(
            2 * formats[own].itemsize * page_numbers(own, formats[own])
            if isinstance(own, Cache)
            else 4 * tiling.state_numbers(own)
            for own in plan.members(group)
        )

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        """The bytes of device memory that `load` and its steps would take, found by a dry run."""
        dry_run = DryRun(self.gpu)
        CudaExecutor(
            plan, capacity, dry_run, {}, self.fast, kv_formats(plan, self._kv_dtype)
        ).allocate()
        return dry_run.nbytes

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        formats = kv_formats(plan, self._kv_dtype)
        return CudaExecutor(plan, capacity, self.gpu, self.named_weights, self.fast, formats)


class _Call(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]


class Observer(Protocol):
    def begin(self, segments: Sequence[Segment]) -> None: ...

    def follow(self, op: Op, extent: Extent) -> None:
        """An eager step has just run `op`."""


class CudaExecutor(Executor):
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        gpu: Device,
        named_weights: dict[Hashable, DeviceMatrix],
        fast: FastKernels,
        kv: KvFormats,
    ) -> None:
        self._gpu = gpu
        self.kv_formats = kv
        records = gpu.pinned_zeros((capacity.rows,), record_dtype(plan))
        self._host_words = as_words(records)
        self._device_words = self._zeros(self._host_words.shape)
        super().__init__(plan, capacity, records, self._device_words)

        self._binder = Binder(self, gpu, Weights(gpu, named_weights), fast, kv)
        self.pools, self.states = self._binder.pools, self._binder.states
        self._calls: dict[tuple[Op, Extent], list[_Call]] = {}
        # What the next launches are for, in the body and in the head. Each takes a copy.
        place = {"records": self._device_words.address, "record_bytes": records.itemsize}
        self._steps = abi.Step(**place), abi.Step(**place, is_in_head=True)
        self._mirrors: dict[Rows, deque[Array]] = {}
        self._wait_for_upload: Callable[[], None] = lambda: None
        self._observer: Observer | None = None
        self.observed: set[Kernel] = set()  # those that have run before an observer's eyes

    def allocate(self) -> None:
        """Take now the weights and scratch that steps would take as they come to need them."""
        for op in self.plan.ops:
            self._binder.bind(op, Extent(2, 2, 1, 2))

    def kernels(self, ops: Iterable[Op], extent: Extent) -> set[Kernel]:
        """Those that a step of this extent would launch."""
        bucket = tiling.in_buckets(extent)
        return {tiles.kernel for op in ops for tiles, _ in self._binder.bind(op, bucket)}

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def begin(self, segments: Sequence[Segment]) -> Extent:
        self._wait_for_upload()  # of the records that are about to be overwritten
        extent, records = super().begin(segments), self.records
        rows = min(tiling.bucket_of(extent.rows), self.capacity.rows)
        records["row"]["position"][extent.rows : rows] = PADDING
        records["segment"]["count"][extent.segments : rows] = 0
        records["want"]["row"][extent.wanted : rows] = PADDING
        self._gpu.copy(self._device_words[:rows], self._host_words[:rows])
        self._wait_for_upload = self._gpu.mark()
        if self._observer:
            self._observer.begin(segments)
        return extent

    def run(self, ops: Ops, extent: Extent) -> None:
        if self._observer is None:
            with self._gpu.launching():
                self._launch(ops, extent)
            return
        for op in ops:
            kernels = self.kernels([op], extent)
            with blaming([kernel.name for kernel in kernels]):
                with self._gpu.launching():
                    self._launch((op,), extent)
                self._observer.follow(op, extent)
            self.observed |= kernels

    def bucket(self, extent: Extent) -> Extent | None:
        most = self.capacity.rows, self.capacity.lanes, self.capacity.wanted, 2
        bucket = Extent(*map(min, tiling.in_buckets(extent), most))
        return bucket if bucket.rows <= tiling.MOST_CAPTURED_ROWS else None

    def capture(self, ops: Ops, bucket: Extent) -> Replay:
        for op in ops:  # compile and allocate now: a capture may do neither
            self._calls_for(op, tiling.in_buckets(bucket))
        launch_graph = self._gpu.capture(partial(self._launch, ops, bucket))
        return lambda _: launch_graph()

    def read(self, rows: Rows, count: int) -> Array:
        array = np.empty((count, rows.width), np.float32)
        self._gpu.copy(array, self.view(rows)[:count])
        self._gpu.wait()
        return array

    def fetch(self, rows: Rows, count: int) -> Callable[[], Array]:
        if rows not in self._mirrors:  # one for each step that can be under way
            shape = self.view(rows).shape
            self._mirrors[rows] = deque(self._gpu.pinned_zeros(shape, np.float32) for _ in range(2))
        self._mirrors[rows].rotate()
        mirror = self._mirrors[rows][0][:count]
        self._gpu.copy(mirror, self.view(rows)[:count])
        wait = self._gpu.mark()

        def result() -> Array:
            wait()
            return mirror.copy()

        return result

    def _copy(self, destination: DeviceMatrix, source: Array) -> None:
        """CUDA has read pageable memory by the time that the copy is queued."""
        self._gpu.copy(destination, np.ascontiguousarray(source, destination.dtype))

    def _zeros(self, shape: tuple[int, int], dtype: DTypeLike = np.float32) -> DeviceMatrix:
        return self._gpu.zeros(shape, dtype)

    def _launch(self, ops: Ops, extent: Extent) -> None:
        for step, rows in zip(self._steps, (extent.rows, extent.wanted), strict=True):
            step["rows"], step["segments"] = rows, extent.segments
        bucket = tiling.in_buckets(extent)
        for op in ops:
            for function, grid, block, args in self._calls_for(op, bucket):
                function(grid, block, args)

    def _calls_for(self, op: Op, bucket: Extent) -> list[_Call]:
        if (op, bucket) not in self._calls:
            step, bound = self._steps[op in self.head], self._binder.bind(op, bucket)
            with blaming([tiles.kernel.name for tiles, _ in bound]):
                self._calls[op, bucket] = [
                    _Call(self._gpu.function(kernel), grid, block, (step, *args))
                    for (kernel, grid, block), args in bound
                ]
        return self._calls[op, bucket]
