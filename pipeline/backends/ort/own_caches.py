"""Edits to a decoder's graph, whose attention would otherwise manage its KV by itself."""

import onnx

from greenroom.pipeline.package.graph import Graph, attributes

ADDED_POSITIONS = "greenroom.position_ids"


def keep_whole_caches(graph: Graph) -> bool:
    """A cache that the operator slides by itself could not be mirrored into pages by position."""
    settings = [a for node in graph.all_nodes() for a in node.attribute]
    sliding = [a for a in settings if a.name == "sliding_window_cache" and a.i]
    for attribute in sliding:
        attribute.i = 0
    return bool(sliding)


def feed_positions_to_attention(graph: Graph, port: str | None) -> bool:
    """GroupQueryAttention counts positions from the KV's length, which a window cuts short."""
    rotating = [n for n in graph.nodes("GroupQueryAttention") if attributes(n).get("do_rotary")]
    for node in rotating:
        node.input.extend([""] * (10 - len(node.input)))
        node.input[9] = node.input[9] or port or ADDED_POSITIONS
    if rotating and not port:
        value = onnx.helper.make_tensor_value_info(
            ADDED_POSITIONS, onnx.TensorProto.INT64, [1, None]
        )
        graph.model.graph.input.append(value)
    return bool(rotating)
