"""Positions along time, height and width, for decoders that see a picture as a grid."""

import math
from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError


def grid_positions(input_ids: Sequence[int], placeholder: int, grids: Array) -> Array:
    """int64 [3, tokens]. `grids` holds each picture's (time, height, width) in patches.

    Text counts on all three axes alike. A picture that starts at p gives the token at (row, column)
    the position (p, p + row, p + column), and what follows resumes past its longer side.
    """
    slots = np.flatnonzero(np.asarray(input_ids) == placeholder)
    pieces, placed, position = [], 0, 0
    for number, (rows, columns) in enumerate(_token_grids(grids, len(slots)), 1):
        own, slots = np.split(slots, [rows * columns])
        if own[-1] - own[0] >= len(own):
            raise InputError(f"image {number} needs {len(own)} placeholders in a row")
        pieces.append(_text(position, own[0] - placed))
        position += own[0] - placed
        pieces.append(position + np.indices((1, rows, columns)).reshape(3, -1))
        position += max(rows, columns)
        placed = own[-1] + 1
    pieces.append(_text(position, len(input_ids) - placed))
    return np.concatenate(pieces, axis=1, dtype=np.int64)


def _text(start: int, length: int) -> Array:
    return np.tile(np.arange(start, start + length), (3, 1))


def _token_grids(grids: Array, tokens: int) -> list[tuple[int, int]]:
    """A square of patches makes one token, and the totals tell its side."""
    if grids.shape[1:] != (3,) or (grids < 1).any() or (grids[:, 0] != 1).any():
        raise InputError("each image's grid must be [1, height, width], in patches")
    sides: list[list[int]] = grids[:, 1:].tolist()
    patches = sum(map(math.prod, sides))
    merge = math.isqrt(patches // tokens) if tokens else 0
    if not merge or tokens * merge**2 != patches or (grids[:, 1:] % merge).any():
        raise InputError(f"{tokens} image placeholders do not fit grids of {patches} patches")
    return [(height // merge, width // merge) for height, width in sides]
