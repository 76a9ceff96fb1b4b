"""Panels for `csrc/short_tile.h`. Each starts with its columns' scales, which blocks' multiply."""

from functools import reduce

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.blocks import BLOCK, split_nibbles

_LONGEST_CODES = 188  # of 16, before rounding adds up to 2 (see `csrc/short_stage.c`)
# Activations are multiplied by Hadamard's matrix, and weights by its inverse.
_ROTATION = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32) / 2] * 5)


def rotated_bytes(columns: Array) -> list[Array]:
    """From [panels, PANEL, blocks * BLOCK] of floats: the scales, then the fields of the blocks."""
    numbers = columns.astype(np.float32).reshape(*columns.shape[:2], -1, BLOCK)
    with np.errstate(invalid="ignore"):  # NaN or infinity reaches the result through the scale
        # [panels, blocks, 2 shorts, 2 bytes, 8 lines, PANEL], so that columns are worked on at once
        rotated = (_ROTATION @ numbers.transpose(0, 2, 3, 1)).reshape(
            len(numbers), -1, 2, 2, 8, numbers.shape[1]
        )
        lengths = np.sqrt(np.einsum("pbsilc,pbsilc->pbsc", rotated, rotated))
        needed = np.maximum(lengths / _LONGEST_CODES, np.abs(rotated).max((3, 4)) / 127)
        units = needed.max((1, 2), keepdims=True) / 255 + 2.0**-70
        scales = np.ceil(needed / units).clip(1, 255)
        rotated /= (scales * units)[:, :, :, None, None]
        codes = np.rint(rotated + 128, out=rotated).astype(np.uint8)
        return [
            units,
            *map(_by_column, (scales.astype(np.uint8), codes.reshape(*codes.shape[:2], 4, -1))),
        ]


def _by_column(field: Array) -> Array:
    """The axis after the blocks' becomes the last."""
    return np.stack(list(np.moveaxis(field, 2, 0)), axis=-1)


def paired_nibbles(codes: Array, scales: Array, zeros: Array) -> list[Array]:
    """The same, from the fields of Blocks in panels, with an even number of blocks."""
    scales = scales.astype(np.float32)
    with np.errstate(invalid="ignore"):
        units = np.abs(scales).max(2, keepdims=True) / np.iinfo(np.int16).max + 2.0**-100
        steps = np.rint(scales / units).astype(np.int16)
    # [panels, PANEL, pairs, 2 blocks, 2 nibbles, 2 bytes, 8 lines]
    nibbles = split_nibbles(codes).reshape(*codes.shape[:2], -1, 2, 2, 2, 8)
    lines = (nibbles[:, :, :, :, 0] | nibbles[:, :, :, :, 1] << 4).transpose(0, 2, 5, 1, 3, 4)
    pairs = (a.reshape(*a.shape[:2], -1, 2).swapaxes(1, 2) for a in (steps, zeros))
    return [units, *pairs, lines]
