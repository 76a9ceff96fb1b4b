"""Panels of integers for `csrc/amx.h`."""

import ctypes

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu import abi
from greenroom.kernels.cpu.fitting import matrix_view
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.plan import Linear
from greenroom.kernels.weights.blocks import Quantized

_LANES = 16


def round_for_amx(
    library: Library, columns: Array, op: Linear, number_format: str, panels: Array
) -> None:
    """Fills `panels` from some of the operation's columns: [panels, PANEL, whole blocks]."""
    depth, weight = columns.shape[2], op.weights[0]
    matrix, gains = columns.reshape(-1, depth).T, np.ones(depth, np.float32)
    if isinstance(weight, Quantized) and weight.balance:
        gains[: op.x.width] = weight.balance.gains
    room = np.empty((depth + 1, _LANES), np.float32)
    view, number = ctypes.byref(matrix_view(matrix)), abi.FORMATS.index(number_format)
    library.dll.gr_round_for_amx(view, gains.ctypes, number, room.ctypes, panels.ctypes)
