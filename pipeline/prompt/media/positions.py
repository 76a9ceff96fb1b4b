"""Positions along time, height and width, for decoders that see a picture as a grid."""

import math
from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.errors import InputError


def grid_positions(
    input_ids: Sequence[int],
    placeholder: int,
    grids: Array,
    times: Sequence[Sequence[int]] | None = None,
) -> Array:
    """int64 [3, tokens]. `grids` holds (1, height, width) in patches, for each run of placeholders.

    Text counts on all three axes alike. A picture that starts at p gives the token at (row, column)
    the position (p, p + row, p + column), and what follows resumes past the largest of those.
    A video's run has such a picture for each of its `times`, which are added along the first axis.
    """
    slots = np.flatnonzero(np.asarray(input_ids) == placeholder)
    times = times or [(0,)] * len(grids)
    pieces, placed, position = [], 0, 0
    for number, (rows, columns) in enumerate(_token_grids(grids, times, len(slots))):
        offsets = np.array(np.meshgrid(times[number], range(rows), range(columns), indexing="ij"))
        own, slots = np.split(slots, [offsets[0].size])
        if own[-1] - own[0] >= len(own):
            raise InputError(f"image {number + 1} needs {len(own)} placeholders in a row")
        pieces.append(_text(position, own[0] - placed))
        position += own[0] - placed
        pieces.append(position + offsets.reshape(3, -1))
        position += offsets.max() + 1
        placed = own[-1] + 1
    pieces.append(_text(position, len(input_ids) - placed))
    return np.concatenate(pieces, axis=1, dtype=np.int64)


def _text(start: int, length: int) -> Array:
    return np.tile(np.arange(start, start + length), (3, 1))


def _token_grids(
    grids: Array, times: Sequence[Sequence[int]], tokens: int
) -> list[tuple[int, int]]:
    """A square of patches makes one token, and the totals tell its side."""
    if grids.shape[1:] != (3,) or (grids < 1).any() or (grids[:, 0] != 1).any():
        raise InputError("each image's grid must be [1, height, width], in patches")
    sides: list[list[int]] = grids[:, 1:].tolist()
    patches = sum(math.prod(each) * len(own) for each, own in zip(sides, times, strict=True))
    merge = math.isqrt(patches // tokens) if tokens else 0
    if not merge or tokens * merge**2 != patches or (grids[:, 1:] % merge).any():
        raise InputError(f"{tokens} image placeholders do not fit grids of {patches} patches")
    return [(height // merge, width // merge) for height, width in sides]
