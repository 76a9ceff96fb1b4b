"""GroupQueryAttention in float16, since ONNX Runtime's CUDA provider has none in float32."""

from collections.abc import Collection

import onnx
from onnx import TensorProto, helper

from greenroom.pipeline.package.graph import Graph

_OPERATOR = "GroupQueryAttention"
_FLOAT_INPUTS = (0, 1, 2, 3, 4, 7, 8, 11, 14, 15)  # Q, K, V, the past, rotary, sinks and norms
_BIAS = 10


def halve_attention(graph: Graph, kv_ports: Collection[str]) -> bool:
    """Make the KV's ports float16 too, and tell whether the graph was changed.

    It is not if anything else touches the KV, or if attention has a bias, which not every release
    of the provider takes.
    """
    body, attention = graph.model.graph, graph.nodes(_OPERATOR)
    ports = [port for port in (*body.input, *body.output) if port.name in kv_ports]
    carried = {name for node in attention for name in (*node.input[3:5], *node.output[1:3]) if name}
    others = (node for node in graph.all_nodes() if node.op_type != _OPERATOR)
    if (
        {port.type.tensor_type.elem_type for port in ports} != {TensorProto.FLOAT}
        or carried != set(kv_ports)
        or any(carried.intersection(node.input) for node in others)
        or any(any(node.input[_BIAS : _BIAS + 1]) for node in attention)
    ):
        return False

    for value in (*ports, *(value for value in body.value_info if value.name in carried)):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    halves = {name: name for name in ("", *carried)}
    nodes = [
        new
        for node in body.node
        for new in (_between_casts(node, halves) if node.op_type == _OPERATOR else [node])
    ]
    del body.node[:]
    body.node.extend(nodes)
    return True


def _between_casts(node: onnx.NodeProto, halves: dict[str, str]) -> list[onnx.NodeProto]:
    """`halves` names each tensor's float16 form. Layers share some, such as rotary's tables."""
    casts = []
    for slot, name in enumerate(node.input):
        if slot in _FLOAT_INPUTS:
            if name not in halves:
                halves[name] = f"greenroom.half.{name}"
                casts.append(
                    helper.make_node("Cast", [name], [halves[name]], to=TensorProto.FLOAT16)
                )
            node.input[slot] = halves[name]
    result, node.output[0] = node.output[0], f"greenroom.attended.{node.output[0]}"
    return [*casts, node, helper.make_node("Cast", node.output[:1], [result], to=TensorProto.FLOAT)]
