"""What a target provides: a plan bound to memory on one device."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from greenroom.kernels.plan import PAGE_TOKENS, Array, Buffer, Op, Ops, Plan, Rows, reads

Launch = Callable[[int], None]  # runs one bound operation on so many rows
Replay = Callable[[], None]

PADDING = -1  # the position of a row that only fills a bucket


@dataclass(frozen=True)
class Capacity:
    rows: int  # in one step
    head_rows: int = 0  # in one run of the head
    pages: int = 0  # in the pool
    context: int = 0  # tokens in one sequence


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
        ("pages", np.int32, (_padded(5 + pages) - 5,)),
        ("inputs", np.float32, (sum(_padded(rows.width) for rows in plan.inputs.values()),)),
    ]
    return np.dtype(layout)


def _padded(words: int) -> int:
    """Inputs start on 64-byte lines, which wide loads need."""
    return -(-words // 16) * 16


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
        self._allocate_buffers()

    def _allocate_buffers(self) -> None:
        """Reuse dead buffers, so that every layer works in the same cached memory."""
        plan = self.plan
        last_use = {rows.buffer: op for op in plan.ops for rows in reads(op)}
        kept = (*plan.inputs.values(), *plan.outputs.values(), *plan.head_inputs)
        for rows in kept:
            last_use.pop(rows.buffer, None)

        spare: dict[tuple[int, int], list[Any]] = defaultdict(list)
        head = set(plan.head)
        for op in plan.ops:
            if op.out.buffer not in self._storage:
                height = self.capacity.head_rows if op in head else self.capacity.rows
                shape = (height, op.out.buffer.width)
                reusable = spare[shape]
                self._storage[op.out.buffer] = reusable.pop() if reusable else self._zeros(shape)
            for buffer in dict.fromkeys(rows.buffer for rows in reads(op)):
                if last_use.get(buffer) is op:
                    spare[self._storage[buffer].shape].append(self._storage[buffer])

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
        """Bring later rows to where the head, which starts at row 0, will read them."""
        array = self.view(rows)
        array[:count] = array[first : first + count]

    def upload(self, rows: int) -> None:  # noqa: B027  (on the host there is nothing to copy)
        """Make the first records visible to the kernels."""

    def read(self, rows: Rows, first: int, count: int) -> Array:
        """These rows on the host. Valid until the next operation runs."""
        array: Array = self.view(rows)[first : first + count]
        return array

    def bucket(self, rows: int) -> int:
        """The row count of the captured step that serves `rows`."""
        return rows

    @abstractmethod
    def capture(self, ops: Ops, rows: int) -> Replay:
        """Record the operations without running them. Raises CaptureError if that fails."""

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

    def load(self, plan: Plan, capacity: Capacity) -> Executor: ...


def as_words(records: Array) -> Array:
    return records.view(np.float32).reshape(len(records), -1)
