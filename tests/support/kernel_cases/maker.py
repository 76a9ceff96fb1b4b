"""Seeded operands, from which a case is made."""

import zlib

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.plan import WEIGHT_DTYPES, Constant, Plan, Rows
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.weights.quantize import quantized
from support.kernel_runs import Case, Span

F32, F16, BF16 = WEIGHT_DTYPES
QUANTIZED = ("int8", "int4")
ROUNDED = "rounded to int8"  # a target may round these in its own way


class Maker:
    """Seeded operands for one case."""

    def __init__(self, name, lengths):
        self.name, self.lengths = name, lengths
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.inputs, self.sequences = {}, [{} for _ in lengths]

    def rows(self, width, values=None):
        """An input. It starts at an odd column of a wider buffer, as a fused product's parts do."""
        name = f"input{len(self.inputs)}"
        self.inputs[name] = Rows.new(width + 3)
        for inputs, length in zip(self.sequences, self.lengths, strict=True):
            inputs[name] = np.full((length, width + 3), np.nan, np.float32)
            inputs[name][:, 1:-2] = (values or self.random.standard_normal)((length, width))
        return self.inputs[name].columns(1, width)

    def constant(self, *shape, dtype=F32, scale=1.0):
        return Constant(None, (self.random.standard_normal(shape) * scale).astype(dtype))

    def weight(self, depth, columns, dtype):
        if dtype == ROUNDED:
            return quantized(self.weight(depth, columns, F32), 8)
        if dtype not in QUANTIZED:
            return self.constant(depth, columns, dtype=dtype, scale=depth**-0.5)
        bits, shape = int(dtype[-1]), (columns, ceil_div(depth, BLOCK))
        blocks = Blocks(
            self.random.integers(0, 256, (*shape, BLOCK * bits // 8), np.uint8),
            (self.random.standard_normal(shape) * 2.0 ** (1 - bits) / depth**0.5).astype(F16),
            self.random.integers(0, 2**bits, shape, np.uint8),
        )
        return Quantized(None, bits, columns, depth, lambda: blocks)

    def norm(self, size, dtype=F32, *, centered=False):
        weight = Constant(None, self.random.uniform(0.5, 1.5, size).astype(dtype))
        bias = self.constant(size, dtype=dtype) if centered else None
        return ops.Norm(weight, 1e-2, centered, bias)

    def case(self, *operations, steps=None, rounds=False):
        plan = Plan(self.inputs, {"out": operations[-1].out}, operations)
        whole = [[Span(number, 0, length) for number, length in enumerate(self.lengths)]]
        return Case(self.name, plan, self.sequences, steps or whole, rounds)
