"""Cutting an encoder into trunks, which are plans, and what is left around them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from greenroom.pipeline.backends.native.compile.trunk import Trunk, grow_trunk
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph

_ATTENTION = ("Attention", "MultiHeadAttention")
_PRODUCTS = ("MatMul", "MatMulNBits")


@dataclass(frozen=True)
class Remainder:
    """Nodes that no trunk holds, such as a stem's convolutions or a tail's pooling."""

    inputs: Collection[str]
    outputs: Collection[str]

    def graph(self, whole: Graph, dtypes: Mapping[str, np.dtype[Any]]) -> Graph:
        """It has only its own weights. ONNX Runtime infers the types of its outputs."""
        nodes, needed = whole.behind(self.outputs, self.inputs)
        model, code = whole.model, helper.np_dtype_to_tensor_dtype
        ports = {port.name: port for port in model.graph.input if port.name in needed}
        computed = sorted(name for name in self.inputs if name not in ports)
        body = helper.make_graph(
            nodes,
            "remainder",
            [
                *ports.values(),
                *(helper.make_tensor_value_info(n, code(dtypes[n]), None) for n in computed),
            ],
            [helper.make_empty_tensor_value_info(name) for name in sorted(self.outputs)],
            [tensor for name, tensor in whole.initializers.items() if name in needed],
        )
        versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
        return whole.with_model(helper.make_model(body, functions=model.functions, **versions))


def cut_encoder(graph: Graph) -> list[Trunk | Remainder]:
    """In running order."""
    cutter = _Cutter(graph)
    parts = list(cutter.parts(graph.outputs))
    if not any(isinstance(part, Trunk) for part in parts):
        raise DeclinedError("it has no attention that is one node")

    needed = set(graph.outputs)
    for number, part in reversed(list(enumerate(parts))):
        if isinstance(part, Remainder):
            parts[number] = Remainder(part.inputs, needed.intersection(part.outputs))
        needed.update(part.inputs)
    return [part for part in parts if isinstance(part, Trunk) or part.outputs]


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._varying = graph.derived_from(graph.inputs)
        self._known = set(graph.inputs)  # what the parts so far can give

    def parts(self, wanted: Collection[str]) -> Iterator[Trunk | Remainder]:
        """Those that compute `wanted`."""
        while trunk := self._next_trunk(wanted):
            yield self._remainder(trunk.inputs)
            yield trunk
            self._known.update(trunk.exits)
        yield self._remainder(wanted)

    def _next_trunk(self, wanted: Collection[str]) -> Trunk | None:
        nodes, _ = self._graph.behind(wanted, self._known)
        if attention := next((node for node in nodes if node.op_type in _ATTENTION), None):
            varying = [node for node in nodes if self._varying.intersection(node.output)]
            seeds = _products_before(attention, varying)
            return grow_trunk(self._graph, seeds, attention.output[0], wanted)
        return None

    def _remainder(self, wanted: Collection[str]) -> Remainder:
        nodes, needed = self._graph.behind(wanted, self._known)
        computed = {name for node in nodes for name in node.output} & self._varying
        remainder = Remainder(needed & self._known, computed.union(wanted) - self._known)
        self._known.update(remainder.outputs)
        return remainder


def _products_before(
    attention: onnx.NodeProto, nodes: Sequence[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Those that give its Q, K and V. A trunk starts at products: they know their inputs' width."""
    if (attention.domain, attention.op_type) == ("com.microsoft", "Attention"):
        return [attention]  # it has them inside it
    writers = {name: node for node in nodes for name in node.output}
    found = [attention]
    for name in attention.input[:3]:
        while (node := writers.pop(name, None)) and node.op_type not in _PRODUCTS:
            name = next((name for name in node.input if name in writers), "")
        found += [node] if node else []
    return found
