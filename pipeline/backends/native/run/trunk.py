"""An encoder's trunk on any target. Each picture or clip is a segment of a ragged step."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Executor, Target
from greenroom.kernels.plan import FULL, RECURRENT, Rows, pages_for
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.ranges import Ranges
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.run.spans import in_steps, keys_seen, spans_of
from greenroom.pipeline.backends.seams import Engine
from greenroom.pipeline.errors import InputError
from greenroom.pipeline.package.spec import Tensors

STEP_ROWS = 4096
_CACHED_ROWS = 1024  # a CPU gains nothing from longer steps, whose buffers outgrow its cache
_LANES = 256

Keys = Mapping[Ranges | None, Array]  # the first and last that each frame sees


def capacity_for(rows: int, lanes: int) -> Capacity:
    """Each segment starts a page, and none keeps its state."""
    blocks = {FULL: pages_for(rows) + lanes - 1, RECURRENT: 1}
    return Capacity(rows, lanes=lanes, context=rows, blocks=blocks)


class TrunkSession:
    """A picture of more than STEP_ROWS frames gets buffers of its own, which last for its call.

    `memory` bounds the bytes of those and the weights. A call holds `lock`.
    """

    def __init__(
        self,
        trunk: Trunk,
        target: Target,
        memory: int | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._trunk, self._target, self._memory = trunk, target, memory
        self._passes = trunk.passes()
        self._lock = lock or threading.Lock()
        self.executor = self._load(capacity_for(STEP_ROWS, _LANES))

    def run(self, feeds: Tensors) -> Tensors:
        trunk = self._trunk
        shape = feeds[trunk.entries[0][0]].shape[:-1]
        try:
            items, frames = shape
            entries = {
                x.rows: np.broadcast_to(feeds[name], (*shape, *x.dims)).reshape(-1, x.rows.width)
                for name, x in trunk.entries
            }
            # A convolution reads across any ranges, so then an item is not cut.
            reaches = {*trunk.ranges, None} if trunk.plan.recurrent else set(trunk.ranges)
            keys = {ranges: _keys(feeds, ranges, items, frames) for ranges in reaches}
        except ValueError:
            shapes = {name: list(feeds[name].shape) for name in trunk.inputs}
            raise InputError(f"the encoder cannot run its layers on {shapes}") from None

        results = {name: np.empty((*shape, *x.dims), x.dtype) for name, x in trunk.exits.items()}
        exits = [(x.rows, results[n].reshape(-1, x.rows.width)) for n, x in trunk.exits.items()]
        if items * frames:
            with self._lock:
                self._run_steps(entries, keys, exits)
        return results

    def _run_steps(
        self, entries: Mapping[Rows, Array], keys: Keys, exits: Sequence[tuple[Rows, Array]]
    ) -> None:
        spans, executor = spans_of(keys.values()), self.executor
        if (longest := max(map(len, spans))) > STEP_ROWS:
            executor = self._load(capacity_for(longest, _LANES))
        most = min(STEP_ROWS, _CACHED_ROWS) if self._target.device == "cpu" else STEP_ROWS
        for step in in_steps(spans, most, _LANES):
            start, stop = step[0].start, step[-1].stop
            for rows, array in entries.items():
                executor.write(rows, array[start:stop])
            for ranges, ops in self._passes:
                executor.run(ops, executor.begin(_segments(step, keys[ranges])))
            for rows, array in exits:
                array[start:stop] = executor.read(rows, stop - start)

    def _load(self, capacity: Capacity) -> Executor:
        plan, target = self._trunk.plan, self._target
        if self._memory is not None:
            pages = capacity.blocks[FULL] * target.block_bytes(plan, FULL)
            if (needed := target.footprint(plan, capacity) + pages) > self._memory:
                raise InputError(
                    f"the encoder needs {needed / 2**30:.3g} GiB for {capacity.rows:,} frames, "
                    f"and its memory_gib is {self._memory / 2**30:.3g}"
                )
        return target.load(plan, capacity)


def _keys(feeds: Tensors, ranges: Ranges | None, items: int, frames: int) -> Array:
    def for_each_frame(bound: Array) -> Array:
        bound = np.atleast_2d(bound).squeeze(-1)  # along that axis lie the keys
        return np.broadcast_to(bound.reshape(-1, bound.shape[-1] or 1), (items, frames))

    bounds = [feeds[name] for name in ranges] if ranges else [np.array(0), np.array(frames)]
    return keys_seen(*map(for_each_frame, bounds))


def _segments(spans: Sequence[range], keys: Array) -> list[Segment]:
    """Each starts at position 0, so that its bits do not depend on what it is packed with."""
    edges = [0, *accumulate(pages_for(len(span)) for span in spans)]
    return [
        Segment(
            lane,
            0,
            len(span),
            keys=(keys[span.start : span.stop] - span.start).tolist(),
            new_pages={FULL: (0, range(edges[lane], edges[lane + 1]))},
        )
        for lane, span in enumerate(spans)
    ]
