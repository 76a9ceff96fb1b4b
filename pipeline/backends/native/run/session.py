"""The stateless seam on a plan, for components that work token by token."""

import threading

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.executor import Target
from greenroom.kernels.plan import Constant
from greenroom.kernels.step import Segment
from greenroom.kernels.storage import Capacity
from greenroom.pipeline.backends.native.compile.compiler import compile
from greenroom.pipeline.backends.native.compile.values import PerToken
from greenroom.pipeline.backends.native.compile.walk import Lowering, per_token_input
from greenroom.pipeline.backends.seams import DeclinedError, Engine
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Component, PipelineSpec, Tensors

_STEP_ROWS = 256
_PROBED_TOKENS = 3


class NativeSession:
    """A call's other tensors, such as image features, are tables in which tokens look up rows.

    Those look-ups are done in NumPy, for the whole call. What they give is one more input of the
    plan, so one plan serves every call, a few rows at a time.
    """

    def __init__(self, spec: PipelineSpec, component: Component, target: Target) -> None:
        self.engine = Engine("native", target.device, target.description)
        self._component = component
        self._graph = graph = Graph(component.path)
        self._lock = threading.Lock()
        ports = component.inputs
        self._per_token = [
            *filter(None, [component.token_input]),
            *spec.per_token_inputs(component),
        ]
        self._look_ups = _look_ups(graph, set(self._per_token), ports.keys() - self._per_token)

        inputs = {name: per_token_input(name, ports[name]) for name in self._per_token}
        probed = self._looked_up(self.blank_feeds(_PROBED_TOKENS))
        inputs |= {name: _as_rows(name, array) for name, array in probed.items()}
        if stray := (ports.keys() - inputs.keys()) & graph.behind(component.outputs, inputs)[1]:
            raise DeclinedError(f"it uses {min(stray)!r} otherwise than to look up rows")
        compiled = compile(graph, inputs, component.outputs)
        compiled.refuse_running_sums()
        self._outputs = compiled.outputs
        self.executor = target.load(compiled.as_plan(), Capacity(_STEP_ROWS))

    def run(self, feeds: Tensors) -> Tensors:
        batch, length = feeds[self._per_token[0]].shape[:2]
        total, executor, ports = batch * length, self.executor, self._component.outputs
        inputs = {name: feeds[name] for name in self._per_token} | self._looked_up(feeds)
        inputs = {name: array.reshape(total, -1) for name, array in inputs.items()}
        results = {
            n: np.empty((total, x.rows.width), ports[n].dtype) for n, x in self._outputs.items()
        }
        with self._lock:
            for first in range(0, total, _STEP_ROWS):
                count = min(_STEP_ROWS, total - first)
                rows = {name: array[first : first + count] for name, array in inputs.items()}
                executor.run(
                    executor.plan.body, executor.begin([Segment(0, 0, count, inputs=rows)])
                )
                for name, value in self._outputs.items():
                    results[name][first : first + count] = executor.read(value.rows, count)
        return {n: results[n].reshape(batch, length, *x.dims) for n, x in self._outputs.items()}

    def _looked_up(self, feeds: Tensors) -> Tensors:
        lowering = Lowering(self._graph, {n: Constant(None, array) for n, array in feeds.items()})
        return {name: lowering.constant(name).array for name in self._look_ups}

    def blank_feeds(self, tokens: int) -> Tensors:
        """A call with so many tokens, and no rows in its other tensors."""
        feeds = {}
        for name, port in self._component.inputs.items():
            shape = [size or 0 for size in port.shape or ()]
            if name in self._per_token:
                shape[:2] = 1, tokens
            feeds[name] = np.zeros(shape, port.dtype)
        return feeds


def _look_ups(graph: Graph, per_token: set[str], others: set[str]) -> list[str]:
    """The results of each Gather by which tokens pick from what the other inputs give."""
    found = []
    for node in graph.model.graph.node:
        if node.op_type == "Gather" and len(node.input) == 2 and node.output:
            table, index = node.input
            if table in others and table not in per_token and index in per_token:
                found.append(node.output[0])
        for derived in (per_token, others):
            if derived.intersection(node.input):
                derived.update(node.output)
    return found


def _as_rows(name: str, probed: Array) -> PerToken:
    axis = next((axis for axis, size in enumerate(probed.shape) if size != 1), 0)
    if probed.shape[axis : axis + 1] != (_PROBED_TOKENS,) or not probed.size:
        raise DeclinedError(f"{name!r} is not one row a token")
    return PerToken.new(probed.shape[axis + 1 :], probed.dtype, lead=(1,) * axis)
