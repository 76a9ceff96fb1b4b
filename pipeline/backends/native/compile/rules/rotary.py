"""Rotary embeddings that stand outside their attention node."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, Rows, require
from greenroom.pipeline.backends.native.compile.rules import arithmetic
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect, vector
from greenroom.pipeline.backends.native.compile.values import PerToken


def look_up(node: Node, table: Input, positions: Rows) -> Rows:
    require(positions.width == 1, "a token has several indices")
    return arithmetic.look_up(node, expect(table, Constant, "a rotary table"), positions)


def standard(node: Node, x: Input, cos: Input, sin: Input, positions: Input = None) -> list[Input]:
    if positions:
        index = expect(node.entered(positions), PerToken, "position_ids").rows
        return [_rotate(node, x, look_up(node, cos, index), look_up(node, sin, index))]
    rotating = node.attributes.get("rotary_embedding_dim") or _head_size(node, x)
    cos, sin = (node.entered(wave, rotating // 2) for wave in (cos, sin))
    return [_rotate(node, x, vector(cos, "cos").rows, vector(sin, "sin").rows)]


def microsoft(node: Node, x: Input, positions: Input, cos: Input, sin: Input) -> list[Input]:
    return standard(node, x, cos, sin, expect(positions, PerToken, "position_ids"))


def multi_axis(node: Node, x: Input, positions: Input, cos: Input, sin: Input) -> list[Input]:
    positions = expect(positions, PerToken, "position_ids")
    require(positions.shape(1) == (3, 1, 1), "position_ids is not [3, batch, tokens]")
    axes = _axis_of_each_pair(node)

    def combine(table: Input) -> Rows:
        first, *others = (look_up(node, table, positions.rows.columns(n, 1)) for n in range(3))
        for axis, rows in enumerate(others, start=1):
            chosen = Constant(None, axes == axis)
            first = node.emit(plan.Map("where", (chosen, rows, first), Rows.new(len(axes))))
        return first

    waves = [node.tape.once((t, positions, *axes), partial(combine, t)) for t in (cos, sin)]
    return [_rotate(node, x, *waves)]


def _axis_of_each_pair(node: Node) -> Array:
    sections = node.attributes["mrope_section"]
    require(len(sections) == 3 and sum(sections) <= plan.MAX_HEAD_SIZE, "bad mrope_section")
    if node.settings(mrope_layout=[0, 1])["mrope_layout"] == 0:
        return np.repeat(np.arange(3), sections)
    axes = np.zeros(sum(sections), int)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def _head_size(node: Node, x: Input) -> int:
    """0 if only the tables tell."""
    x = expect(x, PerToken, "the input")
    if x.rank == 4 or not x.is_vector:
        return x.dims[0]
    heads = operator.index(node.attributes.get("num_heads", 0))
    return heads and x.rows.width // heads


def _rotate(node: Node, x: Input, cos: Rows, sin: Rows) -> PerToken:
    x = expect(x, PerToken, "the input")
    settings = node.settings(interleaved=[0, 1], is_packed_batching=[0], scale=[1])
    require(x.fold == len(x.dims) == 1, "the input is not made of heads")
    size = _head_size(node, x) or 2 * cos.width
    rotating = node.attributes.get("rotary_embedding_dim") or size
    require(rotating == 2 * cos.width, "the tables do not fit the columns that rotate")
    rotate = plan.Rotate(x.rows, cos, sin, size, x.like().rows, bool(settings["interleaved"]))
    return replace(x, rows=node.emit(rotate))
