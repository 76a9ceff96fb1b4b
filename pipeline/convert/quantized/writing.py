"""Nodes whose weights keep their checkpoint's codes."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.convert.quantized.layout import Layout, packed

if TYPE_CHECKING:
    from greenroom.pipeline.convert.writer import GraphWriter


def product(graph: "GraphWriter", x: str, name: str, layout: Layout) -> str:
    if layout.coded.zeros is None:
        weight = dequantized(graph, name, [layout], stacked=False)
        return graph.op("MatMul", x, graph.op("Transpose", weight, perm=[1, 0]))
    if layout.inputs is not None:
        x = graph.columns(x, layout.inputs)
    bits, lines, depth = layout.coded.bits, len(layout.lines), len(layout.columns)
    shape = lines, ceil_div(depth, layout.block), layout.block * bits // 8
    pieces = (packed(codes, bits) for codes in layout.codes(in_whole_blocks=True))
    codes = graph.in_pieces(name, pieces, shape)
    scales, zeros = _scales_and_zeros(graph, name, [layout], stacked=False)
    sizes: dict[str, Any] = {"K": depth, "N": lines, "bits": bits, "block_size": layout.block}
    return graph.op("com.microsoft.MatMulNBits", x, codes, scales, *filter(None, [zeros]), **sizes)


def packed_experts(graph: "GraphWriter", name: str, experts: Sequence[Layout]) -> list[str]:
    """The codes, the scales and the zeros, as QMoE takes them."""
    first, bits = experts[0], experts[0].coded.bits
    pieces = (packed(codes, bits) for codes in _codes(experts))
    shape = len(experts), len(first.lines), len(first.columns) * bits // 8
    return [graph.in_pieces(name, pieces, shape), *_scales_and_zeros(graph, name, experts)]


def dequantized(
    graph: "GraphWriter", name: str, layouts: Sequence[Layout], *, stacked: bool = True
) -> str:
    """[lines, depth] in float32, or a stack of those, from a byte for each code."""
    first = layouts[0]
    shape = (len(layouts),) * stacked + (len(first.lines), len(first.columns))
    codes = graph.in_pieces(name, _codes(layouts), shape)
    parts = [_constant(graph, f"{name} scales", layouts, _wide_scales, stacked=stacked)]
    if first.coded.zeros:
        parts.append(_constant(graph, f"{name} zeros", layouts, Layout.zeros, stacked=stacked))
    return graph.op("DequantizeLinear", codes, *parts, axis=len(shape) - 1, block_size=first.block)


def _scales_and_zeros(
    graph: "GraphWriter", name: str, layouts: Sequence[Layout], *, stacked: bool = True
) -> list[str]:
    """Zeros are left out where all are the default, in the middle of the codes."""
    bits = layouts[0].coded.bits

    def zeros(layout: Layout) -> Array:
        return packed(layout.zeros(), bits)

    scales = _constant(graph, f"{name} scales", layouts, Layout.scales, stacked=stacked)
    if all((layout.zeros() == 1 << bits - 1).all() for layout in layouts):
        return [graph.widen(scales), ""]
    return [graph.widen(scales), _constant(graph, f"{name} zeros", layouts, zeros, stacked=stacked)]


def _constant(
    graph: "GraphWriter",
    name: str,
    layouts: Sequence[Layout],
    read: Callable[[Layout], Array],
    *,
    stacked: bool,
) -> str:
    if stacked:
        return graph.stacked(name, len(layouts), lambda number: read(layouts[number]))
    return graph.constant(name, read(layouts[0]))


def _codes(layouts: Sequence[Layout]) -> Iterator[Array]:
    return (codes for layout in layouts for codes in layout.codes())


def _wide_scales(layout: Layout) -> Array:
    return layout.scales().astype(np.float32)
