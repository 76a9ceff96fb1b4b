"""What a target provides: a plan bound to memory on one device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import (
    PAGE_TOKENS,
    AppendKV,
    Buffer,
    Cache,
    Gather,
    Op,
    Ops,
    Plan,
    Rows,
    reads,
)

Launch = Callable[[int], None]  # runs one bound operation on so many rows
Replay = Callable[[], None]

PADDING = -1  # the position of a row that only fills a bucket


@dataclass(frozen=True)
class Capacity:
    rows: int  # in one step
    head_rows: int = 0  # in one run of the head
    pages: int = 0  # in the pool
    context: int = 0  # tokens in one sequence
    slots: int = 1  # sequences that may hold state outside the pool

    def pages_of(self, cache: Cache) -> int:
        return self.slots * -(-cache.length // PAGE_TOKENS) if cache.length else self.pages


def record_dtype(plan: Plan, capacity: Capacity) -> np.dtype[Any]:
    """All that varies between steps, as one record a row, so that one copy uploads a step.

    A sequence's rows are adjacent. `owner` is the first of them, whose record holds the pages.
    """
    pages = -(-capacity.context // PAGE_TOKENS)
    layout: list[Any] = [
        ("position", np.int32),
        ("owner", np.int32),
        ("key", np.uint64),
        ("temperature", np.float32),
        ("slot", np.int32),
        ("pages", np.int32, (_padded(6 + pages) - 6,)),
        ("inputs", np.float32, (sum(_padded(rows.width) for rows in plan.inputs.values()),)),
    ]
    return np.dtype(layout)


def _padded(words: int) -> int:
    """Inputs start on 64-byte lines, which wide loads need."""
    return -(-words // 16) * 16


def _assign_storage(
    plan: Plan,
    capacity: Capacity,
    storage: dict[Buffer, Any],
    allocate: Callable[[tuple[int, int]], Any],
) -> None:
    """Complete `storage`. Dead buffers are reused, so every layer works in the same memory."""
    last_use = {rows.buffer: op for op in plan.ops for rows in (op.out, *reads(op))}
    for rows in (*plan.inputs.values(), *plan.outputs.values(), *plan.head_inputs):
        last_use.pop(rows.buffer, None)
    for rows in plan.frames.values():
        storage[rows.buffer] = allocate((capacity.rows, rows.width))
        last_use.pop(rows.buffer, None)

    spare: dict[tuple[int, int], list[Any]] = defaultdict(list)
    head = set(plan.head)
    for op in plan.ops:
        if op.out.buffer not in storage:
            shape = (capacity.head_rows if op in head else capacity.rows, op.out.buffer.width)
            storage[op.out.buffer] = spare[shape].pop() if spare[shape] else allocate(shape)
        for buffer in dict.fromkeys(rows.buffer for rows in (*reads(op), op.out)):
            if last_use.get(buffer) is op:
                spare[storage[buffer].shape].append(storage[buffer])


def footprint(plan: Plan, capacity: Capacity) -> int:
    """The bytes that a loaded plan takes beside the pool, but for vectors and padding."""
    sizes: dict[object, int] = {"records": capacity.rows * record_dtype(plan, capacity).itemsize}
    sizes |= {op: sum(weight.nbytes for weight in op.weights) for op in plan.products}
    for op in plan.ops:
        if isinstance(op, Gather):
            sizes[op.table] = op.table.nbytes
        elif isinstance(op, AppendKV) and op.rotary:
            sizes[op.rotary.cos] = 2 * 4 * op.rotary.cos.array.size

    storage: dict[Buffer, Any] = dict.fromkeys(rows.buffer for rows in plan.inputs.values())
    _assign_storage(plan, capacity, storage, partial(np.broadcast_to, np.float32(0)))
    sizes |= {id(array): array.nbytes for array in storage.values() if array is not None}
    return sum(sizes.values()) + capacity.slots * slot_bytes(plan)


def slot_bytes(plan: Plan) -> int:
    """What a sequence keeps outside its pages, with KV counted as float32."""
    kv = sum(2 * cache.width * (cache.length or 0) for cache in plan.caches)
    return 4 * (kv + sum(op.state_size for op in plan.recurrent))


class Executor(ABC):
    """Fill `records` and `inputs`, `upload` them, `run` or replay operations, then `read`."""

    def __init__(self, plan: Plan, capacity: Capacity, records: Array, device_words: Any) -> None:
        """`device_words` is where the kernels see `records`, as float32 [rows, words]."""
        self.plan = plan
        self.capacity = capacity
        self.records = records
        self.inputs: dict[str, Array] = {}
        self._storage: dict[Buffer, Any] = {}
        self._launches: dict[Op, Launch] = {}

        first_word, start = device_words.shape[1] - records["inputs"].shape[1], 0
        for name, rows in plan.inputs.items():
            self.inputs[name] = records["inputs"][:, start : start + rows.width]
            self._storage[rows.buffer] = device_words[:, first_word + start :][:, : rows.width]
            start += _padded(rows.width)
        _assign_storage(plan, capacity, self._storage, self._zeros)

    def view(self, rows: Rows) -> Any:
        """The device's array behind `rows`."""
        return self._storage[rows.buffer][:, rows.offset : rows.offset + rows.width]

    def run(self, ops: Ops, rows: int) -> None:
        """The eager path: one launch an operation."""
        for op in ops:
            if op not in self._launches:
                self._launches[op] = self._bind(op)
            self._launches[op](rows)

    def move_to_front(self, rows: Rows, first: int, count: int) -> None:
        """Bring later rows to where the head, which starts at row 0, will read them.

        The two ranges do not overlap.
        """
        array = self.view(rows)
        array[:count] = array[first : first + count]

    def upload(self, rows: int) -> None:  # noqa: B027  (on the host there is nothing to copy)
        """Make the first records visible to the kernels."""

    def write(self, rows: Rows, values: Array) -> None:
        """Fill the first rows of one of the plan's `frames`."""
        self.view(rows)[: len(values)] = values

    def read(self, rows: Rows, first: int, count: int) -> Array:
        """These rows on the host. Valid until the next operation runs."""
        array: Array = self.view(rows)[first : first + count]
        return array

    def bucket(self, rows: int) -> int:
        """The row count of the captured step that serves `rows`."""
        return rows

    @abstractmethod
    def capture(self, ops: Ops, rows: int) -> Replay:
        """Record a decode step without running it. Raises CaptureError if that fails.

        In a decode step no two rows are of one sequence, and a target may rely on that.
        """

    @abstractmethod
    def _zeros(self, shape: tuple[int, int]) -> Any:
        """A float32 array on the device."""

    @abstractmethod
    def _bind(self, op: Op) -> Launch: ...


class Target(Protocol):
    """A device at a precision, with the weights that it has loaded."""

    device: str
    description: str

    def page_bytes(self, plan: Plan) -> int:
        """What one page costs, over all layers."""

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        """The bytes that `load` would take, with slots and without the pool's pages."""

    def load(self, plan: Plan, capacity: Capacity) -> Executor: ...


def as_words(records: Array) -> Array:
    return records.view(np.float32).reshape(len(records), -1)
