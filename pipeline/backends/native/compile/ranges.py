"""Reading an encoder's mask as a range of keys for each frame, so that it is never built."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.native.compile.rules.masks import HIDING
from greenroom.pipeline.backends.native.compile.walk import Lowering
from greenroom.pipeline.backends.seams import DeclinedError
from greenroom.pipeline.package.graph import Graph, attributes


class Ranges(NamedTuple):
    """The tensors that hold each frame's first and last key, as [..., frames, 1]."""

    first: str
    last: str


def ranges_behind(graph: Graph, mask: str) -> Ranges:
    """Of And(GreaterOrEqual(keys, first), LessOrEqual(keys, last)), or a bias made from that."""
    try:
        return _Reader(graph).ranges(mask)
    except (DeclinedError, LookupError, ValueError) as error:
        raise DeclinedError(f"the mask {mask!r} is not a range of keys for each frame") from error


class _Reader:
    """Whatever is not as expected raises an error."""

    def __init__(self, graph: Graph) -> None:
        self._writers = {name: node for node in graph.model.graph.node for name in node.output}
        self._lowering = Lowering(graph, {})

    def ranges(self, mask: str) -> Ranges:
        node = self._source(mask, ("Where", "And"))
        if node.op_type == "Where":
            condition, seen, hidden = node.input
            _insist(self._constant(seen).item() == 0 and self._constant(hidden).item() <= HIDING)
            node = self._source(condition, ("And",))
        sides = (self._source(side, ("GreaterOrEqual", "LessOrEqual")) for side in node.input)
        comparisons = {side.op_type: side.input for side in sides}
        (keys, first), (same, last) = comparisons["GreaterOrEqual"], comparisons["LessOrEqual"]
        start, _, step = self._source(keys, ("Range",), last_axes=1).input
        _insist(keys == same and self._constant(start) == 0 and self._constant(step) == 1)
        return Ranges(first, last)

    def _source(self, name: str, kinds: Collection[str], last_axes: int = 2) -> onnx.NodeProto:
        """The node that gives this tensor, but for axes of size 1 before its `last_axes`."""
        node = self._writers[name]
        if node.op_type == "Unsqueeze":
            axes = attributes(node).get("axes") or self._constant(node.input[1]).ravel().tolist()
            is_leading = sorted(axes) == list(range(len(axes)))
            _insist(is_leading or (last_axes == 2 and axes == [1]))
            return self._source(node.input[0], kinds, last_axes)
        _insist(node.op_type in kinds)
        return node

    def _constant(self, name: str) -> Array:
        array = self._lowering.constant(name).array
        return array.astype(np.float64)


def _insist(condition: object) -> None:
    if not condition:
        raise ValueError("another form")
