"""The stateless seam on a plan, for components that work token by token."""

import threading
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.executor import Capacity, Executor, Target
from greenroom.kernels.plan import Constant, Plan
from greenroom.pipeline.backends.native.compile.fusion import fuse
from greenroom.pipeline.backends.native.compile.values import PerToken
from greenroom.pipeline.backends.native.compile.walk import Lowering, per_token_input
from greenroom.pipeline.backends.seams import MAX_BATCH, Engine
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors


@dataclass(frozen=True)
class _Program:
    executor: Executor
    outputs: dict[str, PerToken]


class NativeSession:
    """A call's other tensors, such as image features, enter the lowering as constants.

    Such a call is lowered afresh, which for an embedding takes under a millisecond. Short calls
    without them, as on every routed step, share one program.
    """

    def __init__(self, spec: PipelineSpec, component: Component, target: Target) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._component = component
        self._target = target
        self._per_token = [
            *filter(None, [component.token_input]),
            *spec.per_token_inputs(component),
        ]
        self._graph = Graph(component.path)
        self._lock = threading.Lock()

        others = {name: p for name, p in component.inputs.items() if name not in self._per_token}
        empty = {n: np.zeros([s or 0 for s in p.shape or ()], p.dtype) for n, p in others.items()}
        self._shared = self._compile(empty, MAX_BATCH)

    def warm_up(self) -> None:
        """Run on one token, so that a target that loads lazily has its trouble now."""
        ports = self._component.inputs
        shapes = {name: (1, 1, *(ports[name].shape or ())[2:]) for name in self._per_token}
        self.run(
            {name: np.zeros([n or 0 for n in s], ports[name].dtype) for name, s in shapes.items()}
        )

    def run(self, feeds: Tensors) -> Tensors:
        batch, length = feeds[self._per_token[0]].shape[:2]
        rows = batch * length
        others = {name: array for name, array in feeds.items() if name not in self._per_token}
        is_small = rows <= MAX_BATCH and not any(array.size for array in others.values())
        with self._lock:
            program = self._shared if is_small else self._compile(others, rows)
            executor, ports = program.executor, self._component.outputs
            executor.records["owner"][:rows] = np.arange(rows) // length * length
            for name in self._per_token:
                executor.inputs[name][:rows] = feeds[name].reshape(rows, -1)
            executor.upload(rows)
            executor.run(executor.plan.body, rows)
            return {
                name: executor.read(value.rows, 0, rows)
                .astype(ports[name].dtype)
                .reshape(batch, length, *value.dims)
                for name, value in program.outputs.items()
            }

    def _compile(self, others: Tensors, rows: int) -> _Program:
        ports = self._component.inputs
        inputs = {name: per_token_input(name, ports[name]) for name in self._per_token}
        constants = {name: Constant(None, array) for name, array in others.items()}
        lowering = Lowering(self._graph, {**inputs, **constants})
        outputs = lowering.outputs(self._component.outputs)
        results = {name: value.rows for name, value in outputs.items()}
        body = tuple(fuse(lowering.ops, list(results.values())))
        plan = Plan({name: value.rows for name, value in inputs.items()}, results, body)
        return _Program(self._target.load(plan, Capacity(rows)), outputs)
