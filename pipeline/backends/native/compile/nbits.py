"""Reading the quantised weights of MatMulNBits and its kin."""

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.blocks import BLOCK, Blocks, Quantized, split_nibbles
from greenroom.kernels.plan import Constant, require
from greenroom.pipeline.backends.native.compile.values import is_float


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
    given, own = -(-depth // block_size), -(-depth // BLOCK)
    line_bytes, rest = divmod(codes.array.size, lines)
    is_whole = not rest and line_bytes * 8 in (depth * bits, given * block_size * bits)
    require(codes.array.dtype == np.uint8 and is_whole, "the codes do not fit the weight")
    require(is_float(scales.array.dtype) and scales.array.size == lines * given, "bad scales")
    if zeros:
        require(zeros.array.dtype == np.uint8, "zero points must be integers")
        require(zeros.array.size == lines * -(-given * bits // 8), "bad zero points")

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

    names = [part.name for part in (codes, scales, zeros) if part]
    return Quantized(repr(names) if all(names) else None, bits, lines, depth, load)
