"""The reference, following a target through a model's steps one operation at a time.

Both get the same inputs, so rounding does not build up and cannot flip a choice of experts. Layers
repeat, so it follows one operation of each kind, and a deep model costs no more than a shallow one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Executor
from greenroom.kernels.kv_formats import KvFormats
from greenroom.kernels.plan import Constant, Op, Plan, Weight, reads
from greenroom.kernels.reference.target import ReferenceExecutor
from greenroom.kernels.step import PADDING, Extent, Segment
from greenroom.kernels.storage import Capacity
from greenroom.kernels.weights.blocks import Quantized

_TOLERANCE = 0.03  # of a row, by Euclidean length
_LOGPROB_TOLERANCE = 1e-3
_EXPERT_ROWS = 3  # the reference widens each chosen expert for each row


class MismatchError(RuntimeError):
    """The target's result is not the reference's."""


class Shadow:
    def __init__(self, executor: Executor, capacity: Capacity, kv: KvFormats) -> None:
        """The steps must stay within `capacity`, which may be far less than the executor's."""
        self._executor, plan = executor, executor.plan
        self._reference = ReferenceExecutor(plan, capacity, kv)
        self.followed = {op: _unpacked_once(op) for op in _one_of_each_kind(plan, kv)}
        # A target may do an AppendKV inside its Attend, so it is judged by that one's result.
        self._unseen = {op.out.buffer for op in self.followed if isinstance(op, ops.AppendKV)}
        self._lengths: dict[Op, list[float]] = defaultdict(list)

    def begin(self, segments: Sequence[Segment]) -> None:
        self._reference.begin(segments)

    def follow(self, op: Op, extent: Extent) -> None:
        """The target has just run `op`."""
        if op not in self.followed:
            return
        executor, reference = self._executor, self._reference
        rows = extent.wanted if op in executor.head else extent.rows
        for source in reads(op):
            if source.buffer not in self._unseen:
                count = extent.rows if isinstance(op, ops.Take) else rows
                reference.write(source, executor.read(source, count))
        first = max(0, rows - _EXPERT_ROWS) if isinstance(op, ops.Experts) else 0
        skipped = reference.records["row"]["position"][:first]
        positions, skipped[:] = skipped.copy(), PADDING
        reference.run((self.followed[op],), extent._replace(rows=rows, wanted=rows))
        skipped[:] = positions
        if op.out.buffer not in self._unseen:
            self._compare(op, *(own.read(op.out, rows)[first:] for own in (executor, reference)))

    def _compare(self, op: Op, actual: Array, expected: Array) -> None:
        name = type(op).__name__
        if isinstance(op, ops.Feed | ops.Sample | ops.Score | ops.TopK):
            slack = _LOGPROB_TOLERANCE if isinstance(op, ops.Score) else 0
            if not np.allclose(actual, expected, rtol=0, atol=slack):
                raise MismatchError(f"{name} made another choice than the reference")
            return
        finite = np.isfinite(expected)
        actual, expected = (np.where(finite, own, np.float64(0)) for own in (actual, expected))
        lengths = np.linalg.norm(expected, axis=1)
        self._lengths[op] += lengths.tolist()
        usual = np.median(self._lengths[op]) or 1  # a narrow row can be near zero by chance
        error = np.max(np.linalg.norm(actual - expected, axis=1) / np.maximum(lengths, usual))
        if not error <= _TOLERANCE:
            raise MismatchError(f"{name} was off the reference by {error:.1%}")


def _one_of_each_kind(plan: Plan, kv: KvFormats) -> list[Op]:
    """With whatever fills the caches that they read."""
    appends = [op for op in plan.ops if isinstance(op, ops.AppendKV)]
    filled_by = {op.cache: (_kind(op), kv[op.cache]) for op in appends}
    firsts: dict[object, Op] = {}
    for op in plan.ops:
        if isinstance(op, ops.Attend):
            firsts.setdefault((_kind(op), filled_by[op.cache], op in plan.head), op)
        elif not isinstance(op, ops.AppendKV):
            firsts.setdefault(_kind(op), op)
    caches = {op.cache for op in firsts.values() if isinstance(op, ops.Attend)}
    return [*firsts.values(), *(op for op in appends if op.cache in caches)]


def _kind(value: object) -> object:
    """All that it is made of, but for the numbers in its weights."""
    if isinstance(value, Constant | Quantized):
        return value.shape, value.bits if isinstance(value, Quantized) else value.array.dtype
    if isinstance(value, ops.Factors):
        return value.rank
    if is_dataclass(value):
        return type(value), *(_kind(getattr(value, field.name)) for field in fields(value))
    return tuple(map(_kind, value)) if isinstance(value, tuple) else value


def _unpacked_once(op: Op) -> Op:
    """Left alone, the reference would quantise and widen the weights again on every step."""

    def widened(weight: Weight) -> Weight:
        matrix = weight.matrix() if isinstance(weight, Quantized) else weight.array
        return Constant(None, matrix.astype(np.float32, copy=False))

    def kept(weight: Weight) -> Weight:
        return replace(weight, load=cache(weight.load)) if isinstance(weight, Quantized) else weight

    match op:
        case ops.Linear():
            return replace(op, weights=tuple(map(widened, op.weights)))
        case ops.Experts():
            return replace(op, weights=tuple(tuple(map(kept, own)) for own in op.weights))
        case ops.Gather():
            return replace(op, table=kept(op.table))
    return op
