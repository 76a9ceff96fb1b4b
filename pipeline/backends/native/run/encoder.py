"""The stateless seam for a transformer encoder, on the CPU.

The layers, which are nearly all of the work, run as a plan. ONNX Runtime runs what comes before
them (convolutions, positions) and after them (pooling, a projector), in whatever form that has.
"""

import threading
from dataclasses import dataclass, replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Capacity, Executor, Target
from greenroom.kernels.plan import AppendKV, Attend, Cache, Op, Plan
from greenroom.pipeline.backends.native.compile.fusion import fuse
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


@dataclass(frozen=True)
class _Layers:
    """The trunk, for items of one length."""

    executor: Executor
    exits: dict[str, PerToken]

    @property
    def frames(self) -> int:
        return self.executor.capacity.rows


class NativeEncoder:
    def __init__(self, graph: Graph, target: Target, precision: Precision, threads: int) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._graph, self._target, self._precision = graph, target, precision
        self._trunk = find_trunk(graph)
        self._width = Lowering(graph, {}).constant(self._trunk.norm_weight).array.size
        floats = [port.dtype for port in graph.outputs.values() if is_float(port.dtype)]
        self._dtype = floats[0] if floats else np.dtype(np.float32)
        self._lock = threading.Lock()
        self._layers = self._compile(frames=1)  # declines, or packs the weights, now

        stem = stem_of(graph, self._trunk, self._dtype)
        tail = tail_of(graph, {name: value.dtype for name, value in self._layers.exits.items()})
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
        if frames != self._layers.frames:
            self._layers = self._compile(frames)
        executor, exits = self._layers.executor, self._layers.exits
        results: dict[str, Array] = {
            name: np.empty((items, frames, *value.dims), value.dtype)
            for name, value in exits.items()
        }
        for item in range(items):
            for name, array in entries.items():
                executor.inputs[name][:] = np.broadcast_to(array, shape)[item]
            executor.run(executor.plan.body, frames)
            for name, value in exits.items():
                results[name][item].reshape(frames, -1)[:] = executor.read(value.rows, 0, frames)
        return results

    def _compile(self, frames: int) -> _Layers:
        entries = {name: PerToken.new((self._width,), self._dtype) for name in self._trunk.entries}
        tape = Tape(probes_for(0), frames={x.rows.buffer: frames for x in entries.values()})
        exits = Lowering(self._graph, entries, tape).outputs(self._trunk.exits)
        results = {name: value.rows for name, value in exits.items()}
        stored = [op.out for op in tape.ops if isinstance(op, AppendKV)]
        body = _sharing_caches(fuse(tape.ops, [*results.values(), *stored]))
        plan = Plan({name: value.rows for name, value in entries.items()}, results, tuple(body))
        executor = self._target.load(at_precision(plan, self._precision), Capacity(frames))
        executor.records["position"] = np.arange(frames)
        return _Layers(executor, exits)


def _sharing_caches(ops: list[Op]) -> list[Op]:
    """A layer's keys are dead once it has attended, so the next layer may write over them."""
    shared: dict[tuple[int, int], Cache] = {}

    def share(op: Op) -> Op:
        if not isinstance(op, AppendKV | Attend):
            return op
        return replace(op, cache=shared.setdefault((op.cache.heads, op.cache.head_size), op.cache))

    return list(map(share, ops))
