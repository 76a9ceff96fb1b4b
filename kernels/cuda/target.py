"""A plan on a GPU: one upload, then kernels or one graph launch, then one download."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda import abi
from greenroom.kernels.cuda.binding import Binder, Layout, kv_dtype, page_numbers
from greenroom.kernels.cuda.device import Device, DeviceMatrix, Tally
from greenroom.kernels.cuda.tiling import bucket_of
from greenroom.kernels.cuda.weights import Weights
from greenroom.kernels.executor import (
    PADDING,
    Capacity,
    Executor,
    Launch,
    Replay,
    as_words,
    record_dtype,
)
from greenroom.kernels.plan import Op, Ops, Plan, Rows


class CudaTarget:
    """`exact` keeps KV and all arithmetic in float32, and so leaves the tensor cores idle."""

    device = "cuda"

    def __init__(self, *, exact: bool) -> None:
        self.gpu = Device()
        self.exact = exact
        self.description = self.gpu.description
        self.named_weights: dict[Hashable, DeviceMatrix] = {}

    def page_bytes(self, plan: Plan) -> int:
        return 2 * sum(map(page_numbers, plan.paged_caches)) * kv_dtype(exact=self.exact).itemsize

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        """The bytes of device memory that `load` and its steps would take, found by a dry run."""
        tally = Tally(self.gpu)
        CudaExecutor(plan, capacity, tally, {}, exact=self.exact).allocate()
        return tally.nbytes

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        return CudaExecutor(plan, capacity, self.gpu, self.named_weights, exact=self.exact)


class _Call(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]


class CudaExecutor(Executor):
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        gpu: Device,
        named_weights: dict[Hashable, DeviceMatrix],
        *,
        exact: bool,
    ) -> None:
        self._gpu = gpu
        records = gpu.pinned_zeros((capacity.rows,), record_dtype(plan, capacity))
        self._host_words = as_words(records)
        self._device_words = self._zeros(self._host_words.shape)
        super().__init__(plan, capacity, records, self._device_words)

        weights = Weights(gpu, named_weights)
        self._binder = Binder(plan, self.view, gpu, weights, capacity, exact=exact)
        self.pools, self.states = self._binder.pools, self._binder.states
        self._calls: dict[tuple[Op, int, Layout], _Call | None] = {}
        self._mirrors = {
            rows: gpu.pinned_zeros(self.view(rows).shape, np.float32)
            for rows in plan.outputs.values()
        }
        # What the next launches are for. A launch takes a copy of its arguments.
        self._step = abi.Step(records=self._device_words.address, record_bytes=records.itemsize)
        self._layout = Layout.DECODE
        self._observer: Callable[[Op, int], None] | None = None

    def allocate(self) -> None:
        """Take now the weights and scratch that steps would take as they come to need them."""
        for op in self.plan.ops:
            self._binder.bind(op, 1, Layout.MIXED)

    @contextmanager
    def observed_by(self, observer: Callable[[Op, int], None]) -> Iterator[None]:
        """Call it after each operation, with its count of rows. Steps must be eager."""
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def upload(self, rows: int) -> None:
        self._gpu.copy(self._device_words[:rows], self._host_words[:rows])
        self._gpu.mark()

    def run(self, ops: Ops, rows: int) -> None:
        with self._gpu.launching():
            self._launch_all(ops, rows, self._layout_of(rows))
        self._gpu.wait_for_mark()  # the caller is now free to overwrite the records

    def capture(self, ops: Ops, rows: int) -> Replay:
        for op in ops:  # compile and allocate now: a capture may do neither
            self._call(op, bucket_of(rows), Layout.DECODE)
        launch_graph = self._gpu.capture(partial(self._launch_all, ops, rows, Layout.DECODE))

        def replay() -> None:
            launch_graph()
            self._gpu.wait_for_mark()

        return replay

    def write(self, rows: Rows, values: Array) -> None:
        """CUDA has read pageable memory by the time that the copy is queued."""
        self._gpu.copy(self.view(rows)[: len(values)], np.ascontiguousarray(values, np.float32))

    def read(self, rows: Rows, first: int, count: int) -> Array:
        source, pinned = self.view(rows)[first : first + count], self._mirrors.get(rows)
        mirror = np.empty(source.shape, np.float32) if pinned is None else pinned[first:][:count]
        self._gpu.copy(mirror, source)
        self._gpu.wait()
        return mirror

    def move_to_front(self, rows: Rows, first: int, count: int) -> None:
        matrix = self.view(rows)
        self._gpu.copy(matrix[:count], matrix[first : first + count])

    def bucket(self, rows: int) -> int:
        return min(bucket_of(rows), self.capacity.head_rows or self.capacity.rows)

    def _zeros(self, shape: tuple[int, int]) -> DeviceMatrix:
        return self._gpu.zeros(shape, np.float32)

    def _layout_of(self, rows: int) -> Layout:
        owners, positions = self.records["owner"][:rows], self.records["position"][:rows]
        numbers = np.arange(rows)
        if ((owners == numbers) | (positions == PADDING)).all():
            return Layout.DECODE
        is_one_run = not owners.any() and (positions - numbers == max(positions[0], 0)).all()
        return Layout.PROMPT if is_one_run else Layout.MIXED

    def _launch_all(self, ops: Ops, rows: int, layout: Layout) -> None:
        self._step["rows"], self._layout = rows, layout
        super().run(ops, rows)

    def _bind(self, op: Op) -> Launch:
        def launch(rows: int) -> None:
            if call := self._call(op, bucket_of(rows), self._layout):
                call.function(call.grid, call.block, call.args)
            if self._observer:
                self._observer(op, rows)

        return launch

    def _call(self, op: Op, bucket: int, layout: Layout) -> _Call | None:
        key = op, bucket, layout
        if key not in self._calls:
            call = None
            if bound := self._binder.bind(*key):
                (kernel, grid, block), args = bound
                call = _Call(self._gpu.function(kernel), grid, block, (self._step, *args))
            self._calls[key] = call
        return self._calls[key]
