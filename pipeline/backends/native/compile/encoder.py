"""Cutting an encoder into trunks, which are plans, and what is left around them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from greenroom.pipeline.backends.native.compile.trunk import ATTENTION, Trunk, grow_trunk
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph

_PRODUCTS = ("MatMul", "MatMulNBits")
_FEWEST_INPUTS = 32  # a narrower product is cheap, and may compute angles, which must stay exact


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


def cut_encoder(graph: Graph, *, with_products: bool = False) -> list[Trunk | Remainder]:
    """In running order.

    `with_products`, those that follow all attention nodes start trunks too, as a projector's do.
    """
    parts = list(_Cutter(graph, with_products).parts())
    trunks = [part for part in parts if isinstance(part, Trunk)]
    if not any(trunk.ranges for trunk in trunks):
        taken = sum(op.x.width * op.out.width for t in trunks for op in t.plan.products)
        if 2 * taken <= sum(math.prod(weight.dims) for weight in graph.initializers.values()):
            raise DeclinedError("it has no attention that is one node")

    needed = set(graph.outputs)
    for number, part in reversed(list(enumerate(parts))):
        if isinstance(part, Remainder):
            parts[number] = Remainder(part.inputs, needed.intersection(part.outputs))
        needed.update(part.inputs)
    return [part for part in parts if isinstance(part, Trunk) or part.outputs]


class _Cutter:
    def __init__(self, graph: Graph, with_products: bool) -> None:
        self._graph, self._with_products = graph, with_products
        self._varying = graph.derived_from(graph.inputs)
        self._known = set(graph.inputs)  # what the parts so far can give
        self._tried: set[str] = set()

    def parts(self) -> Iterator[Trunk | Remainder]:
        while trunk := self._next_trunk():
            yield self._remainder(trunk.inputs)
            yield trunk
            self._known.update(trunk.exits)
        yield self._remainder(self._graph.outputs)

    def _next_trunk(self) -> Trunk | None:
        graph, varying = self._graph, self._varying
        nodes, _ = graph.behind(graph.outputs, self._known)
        nodes = [node for node in nodes if varying.intersection(node.output)]
        if attention := next((node for node in nodes if node.op_type in ATTENTION), None):
            if attention.output[0] in self._tried:
                raise DeclinedError(f"what follows {attention.output[0]!r} does not lower")
            self._tried.add(attention.output[0])
            return grow_trunk(graph, _with_its_products(attention, nodes), varying)

        products = [n for n in nodes if n.op_type in _PRODUCTS and varying.isdisjoint(n.input[1:])]
        for product in products if self._with_products else ():
            if product.output[0] not in self._tried:
                siblings = [node for node in products if node.input[0] == product.input[0]]
                self._tried.update(node.output[0] for node in siblings)
                with suppress(DeclinedError):
                    trunk = grow_trunk(graph, siblings, varying)
                    if trunk.plan.products and trunk.entries[0][1].rows.width >= _FEWEST_INPUTS:
                        return trunk
        return None

    def _remainder(self, wanted: Collection[str]) -> Remainder:
        nodes, needed = self._graph.behind(wanted, self._known)
        computed = {name for node in nodes for name in node.output} & self._varying
        remainder = Remainder(needed & self._known, computed.union(wanted) - self._known)
        self._known.update(remainder.outputs)
        return remainder


def _with_its_products(
    attention: onnx.NodeProto, nodes: Sequence[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """It, and those that give its Q, K and V. Products know their inputs' width, so can start."""
    if (attention.domain, attention.op_type) == ("com.microsoft", "Attention"):
        return [attention]  # it has them inside it
    writers = {name: node for node in nodes for name in node.output}
    found = [attention]
    for name in attention.input[:3]:
        while (node := writers.pop(name, None)) and node.op_type not in _PRODUCTS:
            name = next((name for name in node.input if name in writers), "")
        found += [node] if node else []
    return found
