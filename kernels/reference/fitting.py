"""Fitting blocks of codes to a matrix: what `csrc/fit.c` does, to the bit, but slowly."""

from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.weights.blocks import BLOCK, Blocks

_BLOCKS_AT_ONCE = 4096  # the search then stays in the processor's cache
_TINY = np.float32(1e-30)


def fit(
    matrix: Array, bits: int, ranges: Sequence[float], gains: Array, importance: Array
) -> Blocks:
    """`matrix` is [depth, columns], and the two vectors are padded to whole blocks."""
    (depth, columns), count = matrix.shape, len(gains) // BLOCK
    blocks = Blocks.empty(columns, count, bits)
    step = max(1, _BLOCKS_AT_ONCE // count)
    for first in range(0, columns, step):
        own = blocks.lines(slice(first, first + step))
        padded = np.zeros((count * BLOCK, len(own.codes)), np.float32)
        padded[:depth] = matrix[:, first : first + step]
        numbers = (padded * gains[:, None]).reshape(count, BLOCK, -1)
        codes, scales, zeros = _search(numbers, 2**bits - 1, ranges, importance.reshape(-1, BLOCK))
        codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        own.codes[:] = codes.transpose(2, 0, 1)
        own.scales[:], own.zeros[:] = scales[:, 0].T, zeros[:, 0].T
    return blocks


def _search(
    numbers: Array, top_code: int, ranges: Sequence[float], importance: Array
) -> tuple[Array, Array, Array]:
    """The codes, scales and zeros with the least weighted squared error. A block is on axis 1."""
    low, high = (end(numbers, 1, keepdims=True, initial=0) for end in (np.min, np.max))

    def steps_of(scales: Array, zeros: Array) -> Array:
        steps: Array = np.rint((numbers * (1 / scales)).clip(-zeros, top_code - zeros))
        return steps

    best_fit, best_scales, best_zeros = np.full_like(low, -1), np.ones_like(low), np.zeros_like(low)
    for share in map(np.float32, ranges):
        scales = np.maximum((high - low) * (share / top_code), _TINY)
        zeros = np.rint(((top_code - (high + low) / scales) / 2).clip(0, top_code))
        steps = steps_of(scales, zeros)
        weighted = steps * importance[..., None]
        agreement, squares = ((weighted * x).sum(1, keepdims=True) for x in (numbers, steps))
        scales = agreement / np.maximum(squares, _TINY)  # least squares
        explained = agreement * scales
        is_better = explained > best_fit
        for best, own in ((best_fit, explained), (best_scales, scales), (best_zeros, zeros)):
            np.copyto(best, own, where=is_better)

    limits = np.finfo(np.float16)
    stored = best_scales.clip(limits.smallest_subnormal, limits.max).astype(np.float16)
    codes = steps_of(stored.astype(np.float32), best_zeros) + best_zeros
    return codes.astype(np.uint8), stored, best_zeros
