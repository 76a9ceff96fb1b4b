"""Panels for `csrc/short_tile.h`. Each starts with its columns' scales, which blocks' multiply."""

import ctypes

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.fitting import matrix_view
from greenroom.kernels.cpu.library import NOT_COMPILED, best_library
from greenroom.kernels.weights.blocks import BLOCK

_MOST_LANES = 16
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def rotated_bytes(columns: Array) -> list[Array]:
    """From [panels, PANEL, blocks * BLOCK] of floats: the scales, then the blocks."""
    panels, width, depth = columns.shape
    matrix, scratch = columns.reshape(-1, depth).T, np.empty((depth, _MOST_LANES), np.float32)
    units = np.empty((panels, width), np.float32)
    blocks = np.empty((panels, depth // BLOCK, width * (BLOCK + 2)), np.uint8)
    library = best_library()
    assert library, NOT_COMPILED
    results = (array.ctypes for array in (scratch, units, blocks))
    library.dll.gr_round_to_shorts(ctypes.byref(matrix_view(matrix)), *results)
    return [units, blocks]


def paired_nibbles(codes: Array, scales: Array, zeros: Array) -> list[Array]:
    """The same, from the fields of Blocks in panels, with an even number of blocks."""
    scales = scales.astype(np.float32)
    with np.errstate(invalid="ignore"):
        units = np.abs(scales).max(2, keepdims=True) / np.iinfo(np.int16).max + 2.0**-100
        steps = np.rint(scales / units).astype(np.int16)
    # Whole words are moved, since NumPy is slow on short axes. Each has a half block's codes.
    halves = np.ascontiguousarray(codes).view(np.uint64)
    first, second = halves[..., 0], halves[..., 1]
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    panels, width, count = even.shape
    lines = np.empty((panels, count // 2, 8, width, 4), np.uint8)
    for parity, words in enumerate((even, odd)):
        # [4 bytes of a lane, panels, pairs, 4 lines, PANEL]
        parts = words.view(np.uint8).reshape(panels, width, -1, 4, 4).transpose(3, 0, 2, 4, 1)
        for byte, part in enumerate(parts):
            lines[:, :, parity::2, :, byte] = part
    pairs = (a.reshape(*a.shape[:2], -1, 2).swapaxes(1, 2) for a in (steps, zeros))
    return [units, *pairs, lines]
