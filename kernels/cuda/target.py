"""A plan on a GPU: one upload, then kernels or one graph launch, then one download."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels.cuda import abi
from greenroom.kernels.cuda.binding import Binder, Layout, has_kernel, kv_dtype, page_numbers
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
from greenroom.kernels.plan import Array, Op, Ops, Plan, Rows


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
        if lacking := [op for op in plan.ops if not has_kernel(op)]:
            raise NotImplementedError(f"there is no kernel for this {type(lacking[0]).__name__}")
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
        self.pools = self._binder.pools
        self._calls: dict[tuple[Op, int, Layout], _Call | None] = {}
        self._mirrors: dict[Rows, Array] = {}
        # What the next launches are for. A launch takes a copy of its arguments.
        self._step = abi.Step(records=self._device_words.address, record_bytes=records.itemsize)
        self._layout = Layout.DECODE

    def allocate(self) -> None:
        """Take now the weights and scratch that steps would take as they come to need them."""
        for op in self.plan.ops:
            self._binder.bind(op, 1, Layout.MIXED)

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

    def read(self, rows: Rows, first: int, count: int) -> Array:
        source = self.view(rows)
        if rows not in self._mirrors:
            self._mirrors[rows] = self._gpu.pinned_zeros(source.shape, np.float32)
        mirror = self._mirrors[rows][first : first + count]
        self._gpu.copy(mirror, source[first : first + count])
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
