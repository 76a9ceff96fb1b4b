"""A product's adapters as the C and the CUDA kernels read them: a table of strips, then numbers.

An adapter's `down` factors stand side by side, and its `up` factors along a diagonal. Both
matrices are cut into strips of STRIP columns, and a strip keeps only the lines that are not all
zeros. The table has a line for each adapter, from 0 for none: its strips down, then those up.
Those up come in pairs: adjacent columns or, when gated, the same columns of each weight.
"""

import math
from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import STRIP, Adapters, Factors
from greenroom.kernels.rounding import ceil_div, round_up

_LINE_BYTES = 64
_FLOAT16_EXPONENT, _MOST_GAIN = 14, 40

# It gives scale * left[first : first + depth] @ the numbers, which lie `at` bytes into the whole.
ENTRY = np.dtype([("at", "i8"), ("first", "i4"), ("depth", "i4"), ("scale", "f4")], align=True)

Own = Sequence[Factors | None]  # one adapter's, for each weight


def strips_down(adapters: Adapters) -> int:
    return adapters.low_width // STRIP


def strips_in_all(adapters: Adapters) -> int:
    return strips_down(adapters) + len(_columns(adapters))


def packed_bytes(adapters: Adapters) -> int:
    return _laid_out(adapters)[1]


def pack(adapters: Adapters) -> Array:
    table, size = _laid_out(adapters)
    packed = np.zeros(size, np.uint8)
    for line, own in zip(table[1:], adapters.factors, strict=True):
        halves = np.split(line, [strips_down(adapters)])
        for entries, strips in zip(halves, _in_strips(adapters, own), strict=True):
            lines = np.arange(strips.shape[1]) - entries["first"][:, None]
            kept = strips[(lines >= 0) & (lines < entries["depth"][:, None])]
            gain = _gain(kept) if adapters.format == "float16" else 1
            numbers = (kept * gain).astype(adapters.format).ravel().view(np.uint8)
            packed[entries["at"][0] :][: len(numbers)] = numbers
            entries["scale"] = 1 / gain
    packed[: table.nbytes] = table.ravel().view(np.uint8)
    return packed


def _columns(adapters: Adapters) -> Array:
    """The product's, for each strip up. -1 fills the last pair."""
    halves = np.arange(sum(adapters.widths)).reshape(1 + adapters.gated, -1)
    spare = -halves.shape[1] % (2 * STRIP // len(halves))
    filled = np.pad(halves, [(0, 0), (0, spare)], constant_values=-1)
    return filled.reshape(len(halves), -1, STRIP).swapaxes(0, 1).reshape(-1, STRIP)


def _laid_out(adapters: Adapters) -> tuple[Array, int]:
    """The table without its scales, and where the numbers end."""
    table = np.zeros((1 + len(adapters.factors), strips_in_all(adapters)), ENTRY)
    weight_of_column = np.append(np.repeat(range(len(adapters.widths)), adapters.widths), -1)
    parts = weight_of_column[_columns(adapters)]
    for line, own in zip(table[1:], adapters.factors, strict=True):
        ranks = np.array([*(each.rank if each else 0 for each in own), 0])
        ends, (down, up) = ranks.cumsum(), np.split(line, [strips_down(adapters)])
        down["depth"][: ceil_div(ends[-1], STRIP)] = adapters.depth
        up["first"] = (ends - ranks)[parts].min(axis=1)
        up["depth"] = (np.where(ranks, ends, 0)[parts].max(axis=1) - up["first"]).clip(0)
    sizes = table["depth"].astype(np.int64) * STRIP * np.dtype(adapters.format).itemsize
    start = round_up(table.nbytes, _LINE_BYTES)
    table["at"] = start + sizes.cumsum().reshape(sizes.shape) - sizes
    return table, start + int(sizes.sum())


def _in_strips(adapters: Adapters, own: Own) -> tuple[Array, Array]:
    """Both matrices, as [strips, lines, STRIP]."""
    ranks = adapters.low_width - 1
    down = np.zeros((adapters.depth, ranks), np.float32)
    up = np.zeros((ranks, sum(adapters.widths) + 1), np.float32)
    low = column = 0
    for factors, width in zip(own, adapters.widths, strict=True):
        if factors:
            lines = slice(low, low := low + factors.rank)
            down[:, lines], up[lines, column : column + width] = factors.load()
        column += width
    by_line = down.reshape(len(down), -1, STRIP), up[:, _columns(adapters)]
    return by_line[0].swapaxes(0, 1), by_line[1].swapaxes(0, 1)


def _gain(numbers: Array) -> float:
    """A power of two that lifts small numbers into float16's full precision."""
    _, exponent = math.frexp(np.abs(numbers).max(initial=0))
    return 2.0 ** min(_FLOAT16_EXPONENT - exponent, _MOST_GAIN)
