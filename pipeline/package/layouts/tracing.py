"""Facts that configs omit or get wrong, read from a graph's nodes."""

from collections.abc import Iterable, Iterator

import onnx

from greenroom.pipeline.package.graph import Graph

# Where each operator that rotates by itself may take its table of cosines.
_ROTARY_TABLES = {"GroupQueryAttention": (7,), "RotaryEmbedding": (1, 2), "MRotaryEmbedding": (2,)}
# A position stays one through these. Anything else may clip or bucket it, as relative biases do.
_MOVES = {"Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
_MOVES |= {"Transpose", "Unsqueeze"}
_COUNTS_ON = {"Add", "Range"}
# The operators that hand out features row by row.
_PICKS_ROWS = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Slice"}
# The input that says where each of these writes. Its others may hold another modality's merge.
_SELECTORS = {"Where": 0, "ScatterElements": 1, "ScatterND": 1}


def position_limits(graph: Graph, positions: str | None, caches: Iterable[str]) -> Iterator[int]:
    """The length of each table that is looked up by position, or by the cache's length."""
    constants, pasts = _constants(graph), set(caches)
    counters = {positions}
    for node in graph.all_nodes():
        inputs = list(node.input)
        tables = [inputs[i] for i in _ROTARY_TABLES.get(node.op_type, ()) if i < len(inputs)]
        if node.op_type in ("Gather", "Slice") and counters.intersection(inputs[1:3]):
            tables = inputs[:1] if _works_on_rows(node, constants, graph) else []
        for table in filter(None, map(constants.get, tables)):
            if len(table.dims) == 2 and table.data_type != onnx.TensorProto.INT64:
                yield table.dims[0]
        if (
            (node.op_type == "Shape" and pasts.intersection(inputs))
            or (node.op_type in _MOVES and counters.intersection(inputs[:1]))
            or (node.op_type in _COUNTS_ON and counters.intersection(inputs))
        ):
            counters.update(node.output)


def placeholder_of(graph: Graph, token_input: str, features: str) -> int | None:
    """The token id whose places take the rows of `features`, if the graph shows just one."""
    constants = _constants(graph)
    ids, carriers = {token_input}, {features}
    compared: dict[str, set[int]] = {}
    for node in graph.all_nodes():
        if node.op_type in ("Shape", "Size"):
            continue
        selector = _SELECTORS.get(node.op_type)
        deciding = node.input if selector is None else node.input[selector : selector + 1]
        tokens = {token for name in deciding for token in compared.get(name, ())}
        if node.op_type == "Equal" and ids.intersection(node.input):
            operands = (graph.array(constants[name]) for name in node.input if name in constants)
            tokens |= {int(operand.item()) for operand in operands if operand.size == 1}
        if carriers.intersection(node.input):
            if tokens:
                return tokens.pop() if len(tokens) == 1 and node.op_type in _PICKS_ROWS else None
            carriers.update(node.output)
        elif node.op_type in _MOVES and ids.intersection(node.input[:1]):
            ids.update(node.output)
        compared |= dict.fromkeys(node.output, tokens)
    return None


def _constants(graph: Graph) -> dict[str, onnx.TensorProto]:
    found = dict(graph.initializers)
    for node in graph.all_nodes():
        for attribute in node.attribute:
            found |= {tensor.name: tensor for tensor in attribute.g.initializer}
            if node.op_type == "Constant" and node.output:
                if attribute.name == "value":
                    found[node.output[0]] = attribute.t
                elif attribute.name == "value_int":
                    scalar = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [attribute.i])
                    found[node.output[0]] = scalar
    return found


def _works_on_rows(
    node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], graph: Graph
) -> bool:
    if node.op_type == "Gather":
        return not any(attribute.i for attribute in node.attribute)
    if len(node.input) < 4 or not node.input[3]:
        return True
    return node.input[3] in constants and not graph.array(constants[node.input[3]]).any()
