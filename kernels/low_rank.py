"""A LowRank's factors as the C and the CUDA kernels read them: a table of pieces, then numbers.

The table has a line for each adapter, from 0 for none, and a piece in it for each of the product's
weights. A matrix is cut into strips of STRIP columns, and each is stored as [depth][STRIP].
"""

import math

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Factors, LowRank

STRIP = 16
_LINE_BYTES = 64
_FLOAT16_EXPONENT, _MOST_GAIN = 14, 40

# `down` and `up` count bytes from the table's start. `first` and `width` are the output's columns.
PIECE = np.dtype(
    [
        ("down", "i8"),
        ("up", "i8"),
        ("rank", "i4"),
        ("first", "i4"),
        ("width", "i4"),
        ("scale", "f4"),
    ]
)


def strips(columns: int) -> int:
    return -(-columns // STRIP)


def low_width(op: LowRank) -> int:
    """Of the rows between the two factors, where each piece has an equal share."""
    return len(op.widths) * strips(op.rank) * STRIP


def packed_bytes(op: LowRank) -> int:
    return _laid_out(op)[1]


def pack(op: LowRank) -> Array:
    table, size = _laid_out(op)
    packed = np.zeros(size, np.uint8)
    for piece, factors in zip(table, _by_piece(op), strict=True):
        if not factors:
            continue
        piece["scale"] = factors.scale
        for start, matrix in zip((piece["down"], piece["up"]), factors.load(), strict=True):
            gain = _gain(matrix) if op.format == "float16" else 1
            numbers = _in_strips((matrix * gain).astype(op.format)).view(np.uint8)
            packed[start : start + len(numbers)] = numbers
            piece["scale"] /= gain
    packed[: table.nbytes] = table.view(np.uint8)
    return packed


def _by_piece(op: LowRank) -> list[Factors | None]:
    return [None] * len(op.widths) + [factors for own in op.factors for factors in own]


def _laid_out(op: LowRank) -> tuple[Array, int]:
    """The table, as for pieces that add -0, and where the numbers end."""
    pieces, strip_bytes = [], STRIP * np.dtype(op.format).itemsize
    end = -(-len(_by_piece(op)) * PIECE.itemsize // _LINE_BYTES) * _LINE_BYTES
    for number, factors in enumerate(_by_piece(op)):
        rank, part = factors.rank if factors else 0, number % len(op.widths)
        up = end + strips(rank) * op.x.width * strip_bytes
        pieces.append((end, up, rank, sum(op.widths[:part]), op.widths[part], -0.0))
        end = up + strips(op.widths[part]) * rank * strip_bytes
    return np.array(pieces, PIECE), end


def _gain(matrix: Array) -> float:
    """A power of two that lifts small numbers into float16's full precision."""
    _, exponent = math.frexp(np.abs(matrix).max())
    return 2.0 ** min(_FLOAT16_EXPONENT - exponent, _MOST_GAIN)


def _in_strips(matrix: Array) -> Array:
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % STRIP)])
    return padded.reshape(len(matrix), -1, STRIP).swapaxes(0, 1).ravel()
