"""A trunk without attention, whose rows need nothing of each other."""

import math
import threading
from collections.abc import Iterable

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Target
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.seams import Engine
from greenroom.pipeline.package.spec import Tensors

_STEP_ROWS = 192  # few, since an encoder may have dozens of these, each with buffers of its own


class ProductsSession:
    def __init__(self, trunk: Trunk, target: Target) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._trunk = trunk
        self._sources = {name: trunk.entries_behind(name) for name in trunk.exits}
        self._executor = target.load(trunk.plan, Capacity(_STEP_ROWS))
        self._lock = threading.Lock()

    def run(self, feeds: Tensors) -> Tensors:
        trunk, executor = self._trunk, self._executor
        shape = _common_rows(feeds, trunk.inputs)
        entries, results = trunk.entering(feeds, shape), trunk.room_for_exits(shape)
        total = math.prod(shape)
        with self._lock:
            for start in range(0, total, _STEP_ROWS):
                count = min(_STEP_ROWS, total - start)
                for rows, array in entries.items():
                    executor.write(rows, array[start : start + count])
                executor.run(trunk.plan.body, executor.begin([Segment(0, 0, count)]))
                for name, x in trunk.exits.items():
                    results[name].reshape(total, -1)[start : start + count] = executor.read(
                        x.rows, count
                    )
        return {
            n: _unbroadcast(a, _common_rows(feeds, self._sources[n])) for n, a in results.items()
        }


def _common_rows(feeds: Tensors, names: Iterable[str]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(feeds[name].shape[:-1] for name in names))


def _unbroadcast(array: Array, rows: tuple[int, ...]) -> Array:
    """An exit may have fewer rows than an entry that only other exits depend on."""
    return array[(0,) * (array.ndim - 1 - len(rows)) + tuple(map(slice, rows))]
