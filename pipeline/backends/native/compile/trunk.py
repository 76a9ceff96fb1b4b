"""Finding an encoder's transformer layers, and the graphs that are left before and after them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph

_ATTENTION = {"Attention", "MultiHeadAttention"}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_SKIP_NORMS = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
# None of these can move numbers between two pictures, or two clips, of one call.
_IN_TRUNK = {
    *(*_ATTENTION, *_NORMS, *_SKIP_NORMS, "MatMul", "MatMulNBits", "Split", "Cast", "Identity"),
    *("Add", "Sub", "Mul", "Div", "Clip", "Relu", "Sigmoid", "Tanh", "Swish"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
}


@dataclass(frozen=True)
class Trunk:
    """From the first layer's norm on. Its tensors are [items, frames, columns]."""

    entries: Sequence[str]
    exits: Sequence[str]
    norm_weight: str  # as wide as the entries


def find_trunk(graph: Graph) -> Trunk:
    nodes = graph.model.graph.node
    attention = [node for node in nodes if node.op_type in _ATTENTION]
    if not attention:
        raise DeclinedError("it has no attention that is one node")
    writers = {name: node for node in nodes for name in node.output}
    norm = attention[0]
    while norm.op_type not in _NORMS | _SKIP_NORMS:
        if not norm.input or norm.input[0] not in writers:
            raise DeclinedError("no norm comes before its first attention")
        norm = writers.pop(norm.input[0])
    count = 2 if norm.op_type in _SKIP_NORMS else 1
    if len(norm.input) <= count:
        raise DeclinedError(f"node {norm.name!r} ({norm.op_type}) has no weight")
    entries = list(norm.input[:count])

    fixed, inside = {"", *graph.initializers}.difference(entries), set(entries)
    for node in nodes:
        varying = set(node.input) - fixed
        if not varying and not any(attribute.HasField("g") for attribute in node.attribute):
            fixed.update(set(node.output) - inside)
        elif varying <= inside and node.op_type in _IN_TRUNK:
            inside.update(filter(None, node.output))
        elif node.op_type in _ATTENTION:
            label = node.name or node.output[0]
            problem = "it has a mask, or more than products and norms lead to it"
            raise DeclinedError(f"node {label!r} ({node.op_type}): {problem}")
    _, needed = graph.behind(graph.outputs, inside)
    return Trunk(entries, sorted(needed & inside), norm.input[count])


def stem_of(graph: Graph, trunk: Trunk, dtype: np.dtype[Any]) -> Graph:
    """Its outputs are the trunk's entries."""
    return _part(graph, {}, dict.fromkeys(trunk.entries, dtype))


def tail_of(graph: Graph, exits: Mapping[str, np.dtype[Any]]) -> Graph:
    """It takes the trunk's exits, and those of the encoder's inputs that it needs."""
    return _part(graph, exits, {name: port.dtype for name, port in graph.outputs.items()})


def _part(
    whole: Graph, given: Mapping[str, np.dtype[Any]], wanted: Mapping[str, np.dtype[Any]]
) -> Graph:
    def ports(dtypes: Mapping[str, np.dtype[Any]]) -> list[onnx.ValueInfoProto]:
        codes = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in dtypes.items()}
        return [helper.make_tensor_value_info(name, code, None) for name, code in codes.items()]

    nodes, needed = whole.behind(wanted, given)
    own_inputs = [value for value in whole.model.graph.input if value.name in needed - set(given)]
    weights = [tensor for name, tensor in whole.initializers.items() if name in needed - set(given)]
    body = helper.make_graph(nodes, "part", own_inputs + ports(given), ports(wanted), weights)
    model = whole.model
    return whole.with_model(
        helper.make_model(
            body,
            opset_imports=model.opset_import,
            ir_version=model.ir_version,
            functions=model.functions,
        )
    )
