"""DequantizeLinear of a weight, which is put off until a target packs that weight."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, require
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.blocks import Quantized
from greenroom.kernels.weights.quantize import rounded
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect
from greenroom.pipeline.backends.native.compile.values import Scaled
from greenroom.pipeline.backends.native.compile.weights.nbits import read_nbits

_FLOAT8 = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))


def dequantize(node: Node, *inputs: Input) -> list[Input]:
    codes, scales, *zeros = (expect(x, Constant, "each input") for x in filter(None, inputs))
    node.settings(output_dtype=[0])
    block, rank = node.attributes.get("block_size", 0), len(codes.shape)
    is_blocked = block > 0 and rank > 1 and node.attributes.get("axis", 1) % rank == rank - 1
    require(is_blocked, "it is not in blocks along the last axis")
    require(scales.shape == (*codes.shape[:-1], ceil_div(codes.shape[-1], block)), "bad scales")
    require(scales.array.dtype == np.float32, "its scales are not float32")
    is_float8 = codes.array.dtype in _FLOAT8 and not zeros
    require(is_float8 or (codes.array.dtype == np.uint8 and zeros), "its type is not supported")
    return [Scaled((codes, scales, *zeros), block)]


def transposed(node: Node, x: Scaled) -> Scaled:
    is_plain = node.operator == "Transpose" and node.attributes.get("perm", [1, 0]) == [1, 0]
    require(is_plain and len(x.parts[0].shape) == 2, "it takes a quantised weight apart")
    return replace(x, is_transposed=not x.is_transposed)


def as_weight(parts: tuple[Constant, ...], block: int) -> Quantized:
    """From the codes, scales and perhaps zeros of one matrix of [lines, depth]."""
    codes, scales, *zeros = parts
    require(len(codes.shape) == 2, "the weight is not a matrix")
    lines, depth = codes.shape
    if zeros:
        return read_nbits(*parts, bits=8, block_size=block, lines=lines, depth=depth)

    def numbers() -> Array:
        by_code = np.arange(256, dtype=np.uint8).view(codes.array.dtype).astype(np.float32)
        values: Array = by_code.take(codes.array.view(np.uint8))
        values *= np.repeat(scales.array, min(block, depth), axis=1)[:, :depth]
        return values.T

    name = codes.name and scales.name and f"{codes.name} times {scales.name}"
    return rounded(name, (depth, lines), numbers)
