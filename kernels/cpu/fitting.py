"""Calling `csrc/fit.c`."""

import ctypes
from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import abi
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.weights.blocks import BLOCK, Blocks


def fit(
    library: Library,
    matrix: Array,
    bits: int,
    ranges: Sequence[float],
    gains: Array,
    importance: Array,
) -> Blocks:
    """As `reference.fitting.fit`, on the calling thread. The matrix is read where it lies."""
    blocks = Blocks.empty(matrix.shape[1], len(gains) // BLOCK, bits)
    shares = np.array(ranges, np.float32)
    args = abi.Fit(
        matrix_view(matrix),
        bits,
        shares.ctypes.data,
        len(shares),
        *(array.ctypes.data for array in (gains, importance, *blocks)),
    )
    library.dll.gr_fit(ctypes.byref(args))
    return blocks


def matrix_view(matrix: Array) -> ctypes.Structure:
    number_format = abi.FORMATS.index(matrix.dtype.name)
    return abi.Matrix(matrix.ctypes.data, *matrix.strides, *matrix.shape, number_format)
