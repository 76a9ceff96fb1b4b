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
# The inputs that decide by how much each of these rotates.
_ANGLE_INPUTS = {"GroupQueryAttention": slice(7, 10), "Cos": slice(1), "Sin": slice(1)}
_ANGLE_INPUTS |= dict.fromkeys(("RotaryEmbedding", "MRotaryEmbedding"), slice(1, 4))
_MEASURES = {"Shape", "ReduceMax", "ReduceSum"}
_SPREADS = {"Range", "Expand", "ConstantOfShape", "If"}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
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


def rotary_switches(graph: Graph, mask: str | None, positions: str | None) -> Iterator[int]:
    """Each length past which a whole call is rotated by other angles, as in LongRoPE.

    Beyond it, a token's keys would depend on where its chunk happened to end.
    """
    constants = _constants(graph)
    tokenless = {mask, positions, "", *constants}  # what no token's value has reached
    lengths: set[str] = set()  # numbers that describe the whole call
    switched: dict[str, set[int]] = {}
    for node in graph.all_nodes():
        angles = node.input[_ANGLE_INPUTS.get(node.op_type, slice(0))]
        yield from (length for name in angles for length in switched.get(name, ()))
        if node.op_type != "Shape" and not tokenless.issuperset(node.input):
            continue
        tokenless.update(node.output)
        found = {length for name in node.input for length in switched.get(name, ())}
        varying = set(node.input) - constants.keys()
        if node.op_type in _COMPARISONS and varying and varying <= lengths:
            bounds = (graph.array(constants[name]) for name in node.input if name in constants)
            found |= {int(bound.item()) for bound in bounds if bound.size == 1 and bound > 1}
        elif node.op_type == "Gather" and node.input[0] not in lengths:  # a look-up of angles
            yield from found
        is_spread = node.op_type in _SPREADS or not varying <= lengths
        if node.op_type in _MEASURES or not is_spread:
            lengths.update(node.output)
        if node.op_type != "Shape":
            switched |= dict.fromkeys(node.output, found)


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
