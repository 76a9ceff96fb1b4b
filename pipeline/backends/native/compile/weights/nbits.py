"""Reading the quantised weights of MatMulNBits and its kin."""

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, require
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.blocks import BLOCK, Blocks, Quantized, split_nibbles
from greenroom.pipeline.backends.native.compile.values import is_float

# Twice any 4-bit float is an integer, so it has an 8-bit code.
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
_FP4_CODES = (128 + 2 * _FP4).astype(np.uint8)


def read_nbits(
    codes: Constant,
    scales: Constant,
    zeros: Constant | None = None,
    *,
    bits: int,
    block_size: int,
    lines: int,
    depth: int,
) -> Quantized:
    """Each line's codes are packed low nibble first, and so are its zeros."""
    require(bits in (4, 8), f"{bits}-bit weights are not supported")
    require(block_size > 0 and block_size % BLOCK == 0, f"blocks of {block_size} are not supported")
    require(lines > 0 and depth > 0, "the weight is empty")
    given, own = ceil_div(depth, block_size), ceil_div(depth, BLOCK)
    line_bytes, rest = divmod(codes.array.size, lines)
    is_whole = not rest and line_bytes * 8 in (depth * bits, given * block_size * bits)
    require(codes.array.dtype == np.uint8 and is_whole, "the codes do not fit the weight")
    require(is_float(scales.array.dtype) and scales.array.size == lines * given, "bad scales")
    if zeros:
        require(zeros.array.dtype == np.uint8, "zero points must be integers")
        require(zeros.array.size == lines * ceil_div(given * bits, 8), "bad zero points")

    def for_our_blocks(array: Array) -> Array:
        return np.repeat(array.reshape(lines, -1), block_size // BLOCK, axis=1)[:, :own]

    def load() -> Blocks:
        own_bytes = own * BLOCK * bits // 8
        own_codes = codes.array.reshape(lines, -1)[:, :own_bytes]
        if line_bytes < own_bytes:
            own_codes = np.pad(own_codes, [(0, 0), (0, own_bytes - line_bytes)])
        if zeros is None:
            own_zeros = np.full((lines, given), 1 << bits - 1, np.uint8)
        else:
            own_zeros = split_nibbles(zeros.array) if bits == 4 else zeros.array
        parts = map(for_our_blocks, (scales.array, own_zeros))
        return Blocks(own_codes.reshape(lines, own, -1), *parts)

    return Quantized(_name_of(codes, scales, zeros), bits, lines, depth, load)


def read_mxfp4(codes: Constant, scales: Constant, factor: Constant) -> Quantized:
    """Lines of 4-bit floats, with a power of two for each block. They become 8 bits exactly."""
    lines, blocks = scales.shape
    require(scales.array.dtype == ml_dtypes.float8_e8m0fnu and scales.array.size, "bad scales")
    fits = codes.array.dtype == np.uint8 and 2 * codes.array.size == lines * blocks * BLOCK
    require(fits and factor.array.size == 1, "the codes do not fit the weight")

    def load() -> Blocks:
        nibbles = split_nibbles(codes.array.reshape(lines, blocks, -1))
        halves = scales.array.astype(np.float32) * (factor.array.item() / 2)
        return Blocks(_FP4_CODES[nibbles], halves, np.full(scales.shape, 128, np.uint8))

    return Quantized(_name_of(codes, scales, factor), 8, lines, blocks * BLOCK, load)


def _name_of(*parts: Constant | None) -> str | None:
    names = [part.name for part in parts if part]
    return repr(names) if all(names) else None
