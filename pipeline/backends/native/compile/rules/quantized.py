"""Products and look-ups whose weights come quantised."""

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, require
from greenroom.pipeline.backends.native.compile.rules.arithmetic import apply
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect, vector
from greenroom.pipeline.backends.native.compile.values import PerToken
from greenroom.pipeline.backends.native.compile.weights.nbits import read_nbits


def matmul(node: Node, x: Input, *inputs: Input) -> list[Input]:
    attributes = node.attributes
    x = vector(node.entered(x, attributes["K"]), "the left side")
    codes, scales, zeros, groups, bias = (*inputs, None, None, None)[:5]
    require(not groups and not attributes.get("weight_prepacked"), "its weights are reordered")
    weight = read_nbits(
        expect(codes, Constant, "the weight"),
        expect(scales, Constant, "the scales"),
        expect(zeros, Constant, "the zero points") if zeros else None,
        bits=attributes.get("bits", 4),
        block_size=attributes["block_size"],
        lines=attributes["N"],
        depth=attributes["K"],
    )
    out = x.like(weight.lines)
    node.emit(plan.Linear(x.rows, (weight,), out.rows))
    return [apply("add", node, out, bias) if bias else out]


def gather(
    node: Node, codes: Input, index: Input, scales: Input, zeros: Input = None
) -> list[Input]:
    codes, scales = expect(codes, Constant, "the table"), expect(scales, Constant, "the scales")
    index, attributes = expect(index, PerToken, "the index"), node.attributes
    axes = attributes.get("gather_axis", 0) % 2, attributes.get("quantize_axis", 1) % 2
    require(codes.array.ndim == 2 and axes == (0, 1), "it does not pick quantised rows")
    bits, (entries, line_bytes) = attributes.get("bits", 4), codes.shape
    table = read_nbits(
        codes,
        scales,
        expect(zeros, Constant, "the zero points") if zeros else None,
        bits=bits,
        block_size=attributes.get("block_size", 128),
        lines=entries,
        depth=line_bytes * 8 // bits,
    )
    out = PerToken.new((*index.dims, table.depth), scales.array.dtype, lead=index.lead)
    node.emit(plan.Gather(table, index.rows, out.rows))
    return [out]
