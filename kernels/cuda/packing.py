"""Weights as `csrc/matrix.cuh` reads them: a line of bytes for each column or table entry."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Weight, format_of
from greenroom.kernels.rounding import ceil_div, round_up
from greenroom.kernels.weights.blocks import BLOCK, Quantized

_BAND = 64  # transposing so few rows at a time stays in the cache
_SLAB_BYTES = 64  # what a staged product takes of a line at once
_SECTOR_BYTES = 32  # what the memory fetches at once


def in_octets(count: int) -> int:
    """Rounded up to the eight numbers of one wide load."""
    return round_up(count, 8)


@dataclass(frozen=True)
class Line:
    """The layout of `depth` numbers in a format."""

    format: str
    depth: int

    @property
    def is_quantized(self) -> bool:
        return self.format.startswith("int")

    @property
    def strip_octets(self) -> int:
        return {"int8": 2, "int4": 4}.get(self.format, 1)

    @property
    def blocks(self) -> int:
        return round_up(ceil_div(self.depth, BLOCK), self.strip_octets)

    @property
    def strips(self) -> int:
        if self.is_quantized:
            return 4 * self.blocks // self.strip_octets
        return ceil_div(self.depth, 8)

    @property
    def nbytes(self) -> int:
        if self.is_quantized:
            return round_up(16 * self.strips + 5 * self.blocks, _SECTOR_BYTES)
        return in_octets(self.depth) * np.dtype(self.format).itemsize

    @property
    def input_format(self) -> str:
        """Of the x that it meets on tensor cores."""
        return "float16" if self.is_quantized else self.format

    @property
    def input_bytes(self) -> int:
        """Of a row of that x, in whole slabs."""
        slab = _SLAB_BYTES * self.strip_octets
        return round_up(self.depth * np.dtype(self.input_format).itemsize, slab)


def line_of(weight: Weight) -> Line:
    """`weight` is the right side of a product."""
    return Line(format_of(weight), weight.shape[0])


def pack_columns(weights: Sequence[Weight], *, interleaved: bool) -> Array:
    """The columns of each weight in turn, or one column of each in turn."""
    widths = [weight.shape[1] for weight in weights]
    lines = np.zeros((sum(widths), line_of(weights[0]).nbytes), np.uint8)
    if interleaved:
        places = [lines[first :: len(weights)] for first in range(len(weights))]
    else:
        places = np.split(lines, np.cumsum(widths[:-1], dtype=int))
    for weight, place in zip(weights, places, strict=True):
        if isinstance(weight, Quantized):
            _write_blocks(weight, place)
        else:
            _write_transposed(weight.array, place)
    return lines


def pack_entries(table: Array) -> Array:
    """A table can take gigabytes, so it is copied only if it needs padding."""
    if padding := -table.shape[1] % 8:
        table = np.pad(table, [(0, 0), (0, padding)])
    return np.ascontiguousarray(table).view(np.uint8)


def _write_transposed(matrix: Array, lines: Array) -> None:
    bits = np.dtype(f"u{matrix.itemsize}")  # NumPy moves integers faster than bfloat16
    source, place = matrix.view(bits), lines.view(bits)[:, : len(matrix)]
    for k in range(0, len(matrix), _BAND):
        place[:, k : k + _BAND] = source[k : k + _BAND].T


def _write_blocks(weight: Quantized, lines: Array) -> None:
    line, blocks = line_of(weight), weight.load()
    count = blocks.scales.shape[1]
    codes, scales, zeros = np.split(lines, np.cumsum([16 * line.strips, 4 * line.blocks]), axis=1)
    scales.view(np.float32)[:, :count], zeros[:, :count] = blocks.scales, blocks.zeros

    octet = np.dtype(f"u{weight.bits}")  # eight codes, moved as one integer
    octets = np.zeros((len(lines), line.blocks, 4), octet)
    octets[:, :count] = np.ascontiguousarray(blocks.codes).view(octet)
    by_strip = octets.reshape(len(lines), -1, line.strip_octets, 4).swapaxes(2, 3)
    codes.view(octet)[:] = by_strip.reshape(len(lines), -1)
