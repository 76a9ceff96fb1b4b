"""Weights as the panels of `csrc/tile.h` and `csrc/block_tile.h`."""

from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.blocks import BLOCK, Quantized
from greenroom.kernels.plan import Constant, Linear

PANEL = 32
LAYOUT_VERSION = 1
_BLOCK_BYTES = {"float32": 4 * BLOCK, "int8": BLOCK + 3, "int4": BLOCK // 2 + 3}  # else 16 bits


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def packed_bytes(op: Linear, number_format: str) -> int:
    columns = round_up(2 * op.out.width if op.gated else op.out.width, PANEL)
    size = columns * -(-op.x.width // BLOCK) * _BLOCK_BYTES.get(number_format, 2 * BLOCK)
    size += 4 * columns * (number_format == "int16")
    return round_up(size, 64)  # the next weights start on a cache line


def pack(op: Linear, number_format: str) -> Array:
    """The operation's weights as bytes, panel after panel, padded with zeros."""
    quantized = [weight for weight in op.weights if isinstance(weight, Quantized)]
    if number_format == "int16":
        panels = _pack_words([w.array for w in op.weights if isinstance(w, Constant)], op.gated)
    elif number_format.startswith("int"):
        panels = _pack_blocks(quantized, op.gated)
    else:
        matrices = [
            (w.exact or w.matrix)() if isinstance(w, Quantized) else w.array for w in op.weights
        ]
        panels = _pack_floats(matrices, op.gated, 2 if "bfloat16" in number_format else 1)
    packed = np.ascontiguousarray(panels).reshape(-1).view(np.uint8)
    missing = packed_bytes(op, number_format) - len(packed)
    return np.pad(packed, (0, missing)) if missing else packed


def _in_panels(parts: Sequence[Array], gated: bool) -> Array:
    """From arrays of [columns, ...] to one of [panels, PANEL, ...]."""

    def grouped(array: Array, size: int) -> Array:
        return _padded(array, 0, size).reshape(-1, size, *array.shape[1:])

    if gated:
        return np.concatenate([grouped(part, PANEL // 2) for part in parts], axis=1)
    return grouped(np.concatenate(parts) if len(parts) > 1 else parts[0], PANEL)


def _padded(array: Array, axis: int, multiple: int) -> Array:
    """Not copied if it is whole: a large model's head takes gigabytes."""
    padding = [(0, -size % multiple if n == axis else 0) for n, size in enumerate(array.shape)]
    return np.pad(array, padding) if array.shape[axis] % multiple else array


def _pack_floats(matrices: Sequence[Array], gated: bool, depths_in_line: int) -> Array:
    bits = np.dtype(f"u{matrices[0].itemsize}")  # NumPy moves integers faster than bfloat16
    panels = _in_panels([_padded(matrix.view(bits).T, 1, BLOCK) for matrix in matrices], gated)
    return panels.reshape(len(panels), PANEL, -1, depths_in_line).swapaxes(1, 2)


def _pack_words(matrices: Sequence[Array], gated: bool) -> Array:
    scales, codes = zip(*map(_as_words, matrices), strict=True)
    fields = _in_panels(scales, gated), _pack_floats(codes, gated, depths_in_line=2)
    return np.hstack([np.ascontiguousarray(a).reshape(len(a), -1).view(np.uint8) for a in fields])


def _as_words(matrix: Array) -> tuple[Array, Array]:
    """Each column's scale, and its codes (see `csrc/words.h`)."""
    numbers = matrix.astype(np.float32)
    squares = np.einsum("ij,ij->j", numbers, numbers, dtype=np.float64)
    scales = (np.sqrt(squares + 2.0**-100) / np.iinfo(np.int16).max).astype(np.float32)
    with np.errstate(invalid="ignore"):  # NaN or infinity reaches the result through the scale
        numbers /= scales
        return scales, np.rint(numbers, out=numbers).astype(np.int16)


def _pack_blocks(weights: Sequence[Quantized], gated: bool) -> Array:
    loaded = [weight.load() for weight in weights]
    scales = _in_panels([blocks.scales.astype(np.float16) for blocks in loaded], gated)
    zeros = _in_panels([blocks.zeros for blocks in loaded], gated)
    codes = _in_panels([blocks.byte_codes() for blocks in loaded], gated)
    fours: Array = np.ascontiguousarray(codes).view(np.uint32)  # [panels, PANEL, blocks, BLOCK / 4]
    if weights[0].bits == 4:
        fours = fours[..., ::2] | fours[..., 1::2] << 4
    fields = [np.ascontiguousarray(np.moveaxis(a, 1, -1)) for a in (scales, zeros, fours)]
    return np.concatenate([a.reshape(*a.shape[:2], -1).view(np.uint8) for a in fields], axis=2)
