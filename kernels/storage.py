"""How much memory a plan takes, and which of its buffers share some."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from greenroom.kernels.plan import Buffer, CacheGroup, Gather, Plan, pages_for, reads
from greenroom.kernels.step import record_dtype
from greenroom.kernels.weights import low_rank


@dataclass(frozen=True)
class Capacity:
    rows: int  # in one step
    wanted: int = 0  # rows of one step that get logits
    lanes: int = 1  # sequences that have tables, and so segments in one step
    context: int = 0  # tokens in one sequence
    blocks: Mapping[CacheGroup, int] = field(default_factory=dict)

    def table_shape(self, group: CacheGroup) -> tuple[int, int]:
        return self.lanes, pages_for(group.length or self.context)


def assign_storage(
    plan: Plan,
    capacity: Capacity,
    storage: dict[Buffer, Any],
    allocate: Callable[[tuple[int, int]], Any],
) -> None:
    """Complete `storage`. Dead buffers are reused, so every layer works in the same memory."""
    last_use = {rows.buffer: op for op in plan.ops for rows in (op.out, *reads(op))}
    for rows in (*plan.inputs.values(), *plan.outputs.values()):
        last_use.pop(rows.buffer, None)
    for rows in plan.frames.values():
        storage[rows.buffer] = allocate((capacity.rows, rows.width))
        last_use.pop(rows.buffer, None)

    spare: dict[tuple[int, int], list[Any]] = defaultdict(list)
    head = set(plan.head)
    for op in plan.ops:
        if op.out.buffer not in storage:
            shape = (capacity.wanted if op in head else capacity.rows, op.out.buffer.width)
            storage[op.out.buffer] = spare[shape].pop() if spare[shape] else allocate(shape)
        for buffer in dict.fromkeys(rows.buffer for rows in (*reads(op), op.out)):
            if last_use.get(buffer) is op:
                spare[storage[buffer].shape].append(storage[buffer])


def footprint(plan: Plan, capacity: Capacity) -> int:
    """The bytes that a loaded plan takes beside its blocks, but for vectors and tables."""
    return weight_bytes(plan) + table_bytes(plan) + buffer_bytes(plan, capacity)


def weight_bytes(plan: Plan) -> int:
    adapters = sum(map(low_rank.packed_bytes, plan.adapters))
    return adapters + sum(weight.nbytes for op in plan.products for weight in op.weights)


def table_bytes(plan: Plan) -> int:
    return sum(table.nbytes for table in {op.table for op in plan.ops if isinstance(op, Gather)})


def buffer_bytes(plan: Plan, capacity: Capacity) -> int:
    storage: dict[Buffer, Any] = dict.fromkeys(rows.buffer for rows in plan.inputs.values())
    assign_storage(plan, capacity, storage, partial(np.broadcast_to, np.float32(0)))
    sizes = {id(array): array.nbytes for array in storage.values() if array is not None}
    return capacity.rows * record_dtype(plan).itemsize + int(sum(sizes.values()))
