"""An encoder's masked attention, a block of queries at a time.

Given a mask, ONNX Runtime holds a score for every head and pair of frames: 13 GB for 12 heads and
16,384 patches. So such a node becomes a loop, and its mask is made inside that, block by block.
"""

from typing import NamedTuple

import onnx
from onnx import parser

from greenroom.pipeline.package.graph import Graph

_QUERIES_A_BLOCK = 256
_BIAS = 5

# Names in capitals are the graph's own, and `Attend` stands for the node that this replaces.
_LOOP = """loop () => () {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    block = Constant <value_ints = [%d]> ()
    queries = Shape <start = 1, end = 2> (Q)
    column = Concat <axis = 0> (one, one, queries, one)
    firsts = Expand(FIRST, column)
    lasts = Expand(LAST, column)
    starts = Range(zero, queries, block)
    blocks = Size(starts)
    nothing = Slice(V, zero, zero, one)
    RESULT = Loop(blocks, "", nothing) <body = b (int64 turn, bool go, before) => (bool on, after) {
        on = Identity(go)
        start = Mul(turn, block)
        end = Add(start, block)
        q = Slice(Q, start, end, one)
        first = Slice(firsts, start, end, two)
        last = Slice(lasts, start, end, two)
        from_first = GreaterOrEqual(KEYS, first)
        to_last = LessOrEqual(KEYS, last)
        seen = And(from_first, to_last)
        mask = Where(seen, OPEN, HIDDEN)
        attended = Attend(q, K, V, "", "", mask)
        after = Concat <axis = 1> (before, attended)
    }>
}"""


class _Mask(NamedTuple):
    """`Where(first <= keys <= last, open, hidden)`."""

    keys: str
    first: str
    last: str
    open: str
    hidden: str


def attend_in_blocks(graph: Graph) -> bool:
    """Wherever a mask is a range of keys for each query. Tells whether the graph was changed."""
    body = graph.model.graph
    makers = {name: node for node in body.node for name in node.output}
    masks = [_mask_of(node, makers, graph) for node in body.node]
    if not any(masks):
        return False
    nodes = [
        new
        for node, mask in zip(body.node, masks, strict=True)
        for new in (_as_loop(node, mask) if mask else [node])
    ]
    del body.node[:]
    body.node.extend(nodes)
    needed, _ = graph.behind(graph.outputs, given=())  # without the whole masks
    del body.node[:]
    body.node.extend(needed)
    return True


def _mask_of(node: onnx.NodeProto, makers: dict[str, onnx.NodeProto], graph: Graph) -> _Mask | None:
    def inputs(name: str, op_type: str) -> list[str]:
        """Raises LookupError unless such an operator makes that tensor."""
        if makers[name].op_type != op_type:
            raise LookupError(name)
        return list(makers[name].input)

    is_plain = list(map(bool, node.input)) == [True, True, True, False, False, True]
    if node.op_type != "MultiHeadAttention" or not is_plain or len(node.output) > 1:
        return None
    try:
        seen, *values = inputs(node.input[_BIAS], "Where")
        from_first, to_last = inputs(seen, "And")
        (keys, first), (same, last) = (
            inputs(from_first, "GreaterOrEqual"),
            inputs(to_last, "LessOrEqual"),
        )
        inputs(keys, "Range")
        are_numbers = not any(graph.initializers[name].dims for name in values)
    except LookupError:
        return None
    return _Mask(keys, first, last, *values) if keys == same and are_numbers else None


def _as_loop(attention: onnx.NodeProto, mask: _Mask) -> list[onnx.NodeProto]:
    [result] = attention.output
    given: dict[str, str] = {name.upper(): value for name, value in mask._asdict().items()}
    given |= dict(zip("QKV", attention.input, strict=False)) | {"RESULT": result, "": ""}

    def renamed(name: str) -> str:
        return given.get(name, f"greenroom.{result}.{name}")

    def adapt(graph: onnx.GraphProto) -> None:
        for port in (*graph.input, *graph.output):
            port.name = renamed(port.name)
        for node in graph.node:
            node.input[:], node.output[:] = map(renamed, node.input), map(renamed, node.output)
            if node.op_type == "Loop":
                adapt(node.attribute[0].g)
            elif node.op_type == "Attend":
                node.op_type, node.domain = attention.op_type, attention.domain
                node.attribute.extend(attention.attribute)

    adapt(loop := parser.parse_graph(_LOOP % _QUERIES_A_BLOCK))
    return list(loop.node)
