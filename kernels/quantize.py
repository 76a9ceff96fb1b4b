"""Turning a matrix into blocks of 8-bit or 4-bit codes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.plan import Constant

# Packed weights are cached by name, so a change to the method must change this.
METHOD = 1
# Each block tries these shares of its range. Clipping its ends can serve the rest better.
_RANGES = {8: (1.0,), 4: (0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.07)}
_BLOCKS_AT_ONCE = 4096  # the search then stays in the processor's cache


def quantized(weight: Constant, bits: int) -> Quantized:
    """`weight` is [depth, columns]. The work is done when the result is loaded."""
    return replace(rounded(weight.name, weight.shape, lambda: weight.array, bits), exact=None)


def rounded(
    name: str | None, shape: tuple[int, ...], exact: Callable[[], Array], bits: int = 8
) -> Quantized:
    """For a matrix that is too large to keep. `exact` computes it whenever it is needed."""
    depth, columns = shape
    name = name and f"{name} as int{bits}, method {METHOD}"
    return Quantized(
        name,
        bits,
        columns,
        depth,
        lambda: quantize(exact(), bits),
        exact,
        is_computed=True,
        unrounded=exact,
    )


def quantize(matrix: Array, bits: int) -> Blocks:
    depth, columns = matrix.shape
    count = -(-depth // BLOCK)
    codes = np.empty((columns, count, BLOCK), np.uint8)
    scales, zeros = np.empty((columns, count), np.float16), np.empty((columns, count), np.uint8)
    step = max(1, _BLOCKS_AT_ONCE // count)
    for first in range(0, columns, step):
        lines = slice(first, first + step)
        padded = np.zeros((count * BLOCK, len(codes[lines])), np.float32)
        padded[:depth] = matrix[:, lines]
        own_codes, own_scales, own_zeros = _fit(padded.reshape(count, BLOCK, -1), bits)
        codes[lines] = own_codes.transpose(2, 0, 1)
        scales[lines], zeros[lines] = own_scales[:, 0].T, own_zeros[:, 0].T
    return Blocks(codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4, scales, zeros)


def _fit(numbers: Array, bits: int) -> tuple[Array, Array, Array]:
    """The codes, scales and zeros with the least squared error. A block runs along axis 1."""
    top_code = 2**bits - 1
    low, high = (end(numbers, 1, keepdims=True, initial=0) for end in (np.min, np.max))

    def steps_of(scales: Array, zeros: Array) -> Array:
        steps: Array = np.rint(numbers * (1 / scales))
        np.minimum(np.maximum(steps, -zeros, out=steps), top_code - zeros, out=steps)
        return steps

    def dot(a: Array, b: Array) -> Array:
        sums: Array = np.einsum("bic,bic->bc", a, b)
        return sums[:, None]

    best_fit, best_scales, best_zeros = np.full_like(low, -1), np.ones_like(low), np.zeros_like(low)
    for share in _RANGES[bits]:
        scales = np.maximum((high - low) * (share / top_code), 1e-30)
        zeros = np.rint((top_code - (high + low) / scales) / 2).clip(0, top_code)
        steps = steps_of(scales, zeros)
        agreement = dot(numbers, steps)
        scales = agreement / np.maximum(dot(steps, steps), 1)  # least squares
        fit = agreement * scales
        is_better = fit > best_fit
        for best, own in ((best_fit, fit), (best_scales, scales), (best_zeros, zeros)):
            np.copyto(best, own, where=is_better)

    limits = np.finfo(np.float16)
    stored = best_scales.clip(limits.smallest_subnormal, limits.max).astype(np.float16)
    codes = steps_of(stored.astype(np.float32), best_zeros) + best_zeros
    return codes.astype(np.uint8), stored, best_zeros
