"""What a target provides: a plan bound to memory on one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import mask_words
from greenroom.kernels.plan import RECURRENT, Buffer, CacheGroup, Ops, Plan, Rows
from greenroom.kernels.step import HEADER_WORDS, Extent, Segment, fill, in_whole_lines
from greenroom.kernels.storage import Capacity, assign_storage

Replay = Callable[[Extent], None]


class Executor(ABC):
    """`begin` a step, `run` or replay its operations, then `read` or `fetch` its results.

    A device may still be at work when these return. It does everything in the order of the calls.
    """

    def __init__(self, plan: Plan, capacity: Capacity, records: Array, device_words: Any) -> None:
        """`device_words` is where the kernels see `records`, as float32 [rows, words]."""
        self.plan = plan
        self.capacity = capacity
        self.records = records
        self.head = frozenset(plan.head)
        self._inputs: dict[str, Array] = {}
        self._storage: dict[Buffer, Any] = {}

        start = 0
        for name, rows in plan.inputs.items():
            self._inputs[name] = records["inputs"][:, start : start + rows.width]
            self._storage[rows.buffer] = device_words[:, HEADER_WORDS + start :][:, : rows.width]
            start += in_whole_lines(rows.width)
        assign_storage(plan, capacity, self._storage, self._zeros)

        # What stays from step to step. Each has a row for a lane, but `masks` has one for a want.
        lanes, vocabulary = capacity.lanes, plan.vocabulary
        paged = dict.fromkeys(group for group in plan.groups.values() if group != RECURRENT)
        self.tables = {group: self._zeros(capacity.table_shape(group), np.int32) for group in paged}
        self.history = self._zeros((lanes, capacity.context + 1), np.int32)
        self.biases = self._zeros((lanes, vocabulary))
        self.masks = self._zeros((capacity.wanted, mask_words(vocabulary)), np.uint32)
        self.adjusted = self._zeros((capacity.wanted, vocabulary))  # from Sample to Score
        self._sent_biases: dict[int, Array] = {}

    def view(self, rows: Rows) -> Any:
        """The device's array behind `rows`."""
        return self._storage[rows.buffer][:, rows.offset : rows.offset + rows.width]

    def begin(self, segments: Sequence[Segment]) -> Extent:
        """Make a step known to the kernels, which trust it."""
        extent, row, wanted = fill(self.records, segments), 0, 0
        for segment in segments:
            for name, values in segment.inputs.items():
                self._inputs[name][row : row + segment.count] = values
            for group, (first, pages) in segment.new_pages.items():
                if group in self.tables:  # a stage may have no layer of this kind
                    self._write_row(self.tables[group], segment.lane, pages, first)
            if segment.prefix:
                self._write_row(self.history, segment.lane, segment.prefix)
            for number, want in enumerate(segment.wants, wanted):
                if want.allowed is not None:
                    self._write_row(self.masks, number, want.allowed)
                if want.bias is not None and want.bias is not self._sent_biases.get(segment.lane):
                    self._write_row(self.biases, segment.lane, want.bias)
                    self._sent_biases[segment.lane] = want.bias
            row, wanted = row + segment.count, wanted + len(segment.wants)
        return extent

    @abstractmethod
    def run(self, ops: Ops, extent: Extent) -> None:
        """The eager path: one launch an operation."""

    def bucket(self, extent: Extent) -> Extent | None:
        """That of the captured step which serves this one. None if it is better run eagerly."""
        return Extent(self.capacity.rows)

    @abstractmethod
    def capture(self, ops: Ops, bucket: Extent) -> Replay:
        """Record a step without running it. Raises CaptureError if that fails."""

    def write(self, rows: Rows, values: Array) -> None:
        """Fill the first rows of one of the plan's `frames`."""
        self._copy(self.view(rows)[: len(values)], values)

    def read(self, rows: Rows, count: int) -> Array:
        """The first rows, on the host. Valid until the next operation runs."""
        array: Array = self.view(rows)[:count]
        return array

    def fetch(self, rows: Rows, count: int) -> Callable[[], Array]:
        """Like `read`, but it waits only when called, which may be one more step later."""
        array = self.read(rows, count).copy()
        return lambda: array

    def _write_row(self, matrix: Any, row: int, values: ArrayLike, first: int = 0) -> None:
        array = np.asarray(values, matrix.dtype)[None]
        self._copy(matrix[row : row + 1, first : first + array.size], array)

    def _copy(self, destination: Any, source: Array) -> None:
        destination[:] = source

    @abstractmethod
    def _zeros(self, shape: tuple[int, int], dtype: DTypeLike = np.float32) -> Any:
        """An array on the device."""


class Target(Protocol):
    """A device at a precision, with the weights that it has loaded."""

    device: str
    description: str
    runs_ahead: bool  # it works on one step while the host prepares the next

    def block_bytes(self, plan: Plan, group: CacheGroup) -> int:
        """What one block costs, over all the group's layers."""

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        """The bytes that `load` would take, without the blocks."""

    def load(self, plan: Plan, capacity: Capacity) -> Executor: ...


def as_words(records: Array) -> Array:
    return records.view(np.float32).reshape(len(records), -1)
