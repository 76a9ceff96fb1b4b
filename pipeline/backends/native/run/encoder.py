"""The stateless seam for a transformer encoder, on the CPU.

The layers, which are nearly all of the work, run as a plan. ONNX Runtime runs what comes before
them (convolutions, positions) and after them (pooling, a projector), in whatever form that has.
"""

import threading
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Executor, Target
from greenroom.kernels.plan import FULL, AppendKV, Attend, Cache, Op, Ops, pages_for
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.compiler import compile
from greenroom.pipeline.backends.native.compile.precision import at_precision
from greenroom.pipeline.backends.native.compile.rules.node import Tape
from greenroom.pipeline.backends.native.compile.trunk import find_trunk, stem_of, tail_of
from greenroom.pipeline.backends.native.compile.values import PerToken, is_float, probes_for
from greenroom.pipeline.backends.native.compile.walk import Lowering
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.backends.seams import DeclinedError, Engine
from greenroom.pipeline.errors import InputError, ModelError
from greenroom.pipeline.options import Precision
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Tensors

_USUAL_FRAMES = 4096  # only the rows that are used cost memory


class NativeEncoder:
    def __init__(self, graph: Graph, target: Target, precision: Precision, threads: int) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._graph, self._target = graph, target
        trunk = find_trunk(graph)
        self._width = Lowering(graph, {}).constant(trunk.norm_weight).array.size
        floats = [port.dtype for port in graph.outputs.values() if is_float(port.dtype)]
        dtype = floats[0] if floats else np.dtype(np.float32)
        self._lock = threading.Lock()

        entries = {name: PerToken.new((self._width,), dtype) for name in trunk.entries}
        tape = Tape(probes_for(0), frames={x.rows.buffer: 1 for x in entries.values()})
        compiled = compile(graph, entries, trunk.exits, tape)
        self._exits = compiled.outputs
        self._plan = at_precision(compiled.as_plan(_in_shared_pages(compiled.ops)), precision)
        self._executor = self._load(_USUAL_FRAMES)

        stem = stem_of(graph, trunk, dtype)
        tail = tail_of(graph, {name: value.dtype for name, value in self._exits.items()})
        self._stem_inputs, self._tail_inputs = list(stem.inputs), list(tail.inputs)
        try:
            self._stem = OrtSession(stem, threads=threads, edited=True)
            self._tail = OrtSession(tail, threads=threads, edited=True)
        except ModelError as error:
            raise DeclinedError(f"it does not come apart around its layers: {error}") from error

    def run(self, feeds: Tensors) -> Tensors:
        entries = self._stem.run({name: feeds[name] for name in self._stem_inputs})
        with self._lock:
            known = {**feeds, **self._run_layers(entries)}
        return self._tail.run({name: known[name] for name in self._tail_inputs})

    def _run_layers(self, entries: Tensors) -> Tensors:
        shape, *skips = shapes = [array.shape for array in entries.values()]
        fit = all(skip in (shape, shape[1:], (1, *shape[1:])) for skip in skips)
        if not fit or len(shape) != 3 or shape[2] != self._width or not shape[1]:
            raise InputError(f"{self._graph.path.name} cannot run its layers on {shapes}")
        items, frames, _ = shape
        if frames > self._executor.capacity.rows:
            self._executor = self._load(2 * frames)
        executor, exits = self._executor, self._exits
        keys, pages = [(0, frames - 1)] * frames, {FULL: (0, range(pages_for(frames)))}
        results: dict[str, Array] = {
            name: np.empty((items, frames, *value.dims), value.dtype)
            for name, value in exits.items()
        }
        for item in range(items):
            rows = {name: np.broadcast_to(array, shape)[item] for name, array in entries.items()}
            segment = Segment(0, 0, frames, inputs=rows, keys=keys, new_pages=pages)
            executor.run(self._plan.body, executor.begin([segment]))
            for name, value in exits.items():
                results[name][item].reshape(frames, -1)[:] = executor.read(value.rows, frames)
        return results

    def _load(self, frames: int) -> Executor:
        capacity = Capacity(frames, context=frames, blocks={FULL: pages_for(frames)})
        return self._target.load(self._plan, capacity)


def _in_shared_pages(ops: Ops) -> list[Op]:
    """An item is a segment whose rows all see each other, whatever its length.

    A layer's keys are dead once it has attended, so the next layer may write over them.
    """
    shared: dict[tuple[int, int], Cache] = {}

    def share(op: Op) -> Op:
        if not isinstance(op, AppendKV | Attend):
            return op
        sizes = op.cache.heads, op.cache.head_size
        return replace(op, cache=shared.setdefault(sizes, Cache(*sizes)))

    return list(map(share, ops))
