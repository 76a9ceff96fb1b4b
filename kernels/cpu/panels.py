"""Weights as the panels of `csrc/`: see `tile.h`, `block_tile.h`, `short_tile.h` and `amx.h`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.amx_panels import round_for_amx
from greenroom.kernels.cpu.library import Library
from greenroom.kernels.cpu.short_panels import paired_nibbles, rotated_bytes
from greenroom.kernels.plan import Linear, Weight
from greenroom.kernels.rounding import ceil_div, round_up
from greenroom.kernels.weights.blocks import BLOCK, Quantized, split_nibbles

PANEL = 32
LAYOUT_VERSION = 2
ROTATED = "int8 short", "int8 amx", "int4 amx"  # these are rounded from a weight's own numbers
_NUMBERS_AT_ONCE = 1 << 17  # the work then stays in the processor's cache


class _Layout(NamedTuple):
    """`arrange` gets some panels of each array that `read` gives for a weight's columns."""

    read: Callable[[Weight], Sequence[Array]]
    # Gives any scales of columns, then the fields of blocks. Without it, C writes the panels.
    arrange: Callable[..., list[Array]] | None
    block_bytes: int  # for one column
    block_depth: int = BLOCK
    scale_bytes: int = 0


def packed_bytes(op: Linear, number_format: str) -> int:
    return round_up(_panel_count(op) * _panel_bytes(op, _LAYOUTS[number_format]), 64)


def pack(op: Linear, number_format: str, library: Library) -> Array:
    """The operation's weights as bytes, panel after panel, padded with zeros to a cache line."""
    layout, count = _LAYOUTS[number_format], _panel_count(op)
    packed = np.zeros(packed_bytes(op, number_format), np.uint8)
    panels = packed[: count * _panel_bytes(op, layout)].reshape(count, -1)
    sources = list(zip(*map(layout.read, op.weights), strict=True))
    step = max(1, _NUMBERS_AT_ONCE // (PANEL * op.x.width))
    for first in range(0, count, step):
        own = panels[first : first + step]
        chosen = range(first, first + len(own))
        columns = [_in_panels(parts, op.gated, chosen) for parts in sources]
        if layout.arrange is None:
            round_for_amx(library, _padded(columns[0], 2, 2 * BLOCK), op, number_format, own)
            continue
        fields = layout.arrange(*columns)
        scales, blocks = np.split(own, [PANEL * layout.scale_bytes], axis=1)
        if layout.scale_bytes:
            scales[:] = _as_bytes(fields.pop(0), 1)
        blocks[:] = _as_bytes(np.concatenate([_as_bytes(field, 2) for field in fields], 2), 1)
    return packed


def _panel_count(op: Linear) -> int:
    return ceil_div(op.out.width * (1 + op.gated), PANEL)


def _panel_bytes(op: Linear, layout: _Layout) -> int:
    blocks = ceil_div(op.x.width, layout.block_depth)
    return PANEL * (layout.scale_bytes + blocks * layout.block_bytes)


def _as_bytes(array: Array, kept_axes: int) -> Array:
    return np.ascontiguousarray(array).reshape(*array.shape[:kept_axes], -1).view(np.uint8)


def _in_panels(parts: Sequence[Array], gated: bool, chosen: range) -> Array:
    """From arrays of [columns, ...] to one of [panels, PANEL, ...]."""
    if gated:
        return np.concatenate([_grouped([part], PANEL // 2, chosen) for part in parts], axis=1)
    return _grouped(parts, PANEL, chosen)


def _grouped(parts: Sequence[Array], size: int, chosen: range) -> Array:
    """Some groups of `size` columns, from parts that lie side by side."""
    start, stop, taken = chosen.start * size, chosen.stop * size, []
    for part in parts:
        taken.append(part[max(0, start) : max(0, stop)])
        start, stop = start - len(part), stop - len(part)
    return _padded(np.concatenate(taken), 0, size).reshape(-1, size, *parts[0].shape[1:])


def _padded(array: Array, axis: int, multiple: int) -> Array:
    padding = [(0, -size % multiple if n == axis else 0) for n, size in enumerate(array.shape)]
    return np.pad(array, padding) if array.shape[axis] % multiple else array


def _numbers(weight: Weight) -> list[Array]:
    return [
        (weight.exact or weight.matrix)().T if isinstance(weight, Quantized) else weight.array.T
    ]


def _bfloats(weight: Weight) -> list[Array]:
    return [numbers.astype(ml_dtypes.bfloat16, copy=False) for numbers in _numbers(weight)]


def _unrounded(weight: Weight) -> list[Array]:
    assert isinstance(weight, Quantized) and weight.unrounded
    return [weight.unrounded().T]


def _blocks(weight: Weight) -> Sequence[Array]:
    assert isinstance(weight, Quantized)
    return weight.load()


def _as_lines(columns: Array, depths_in_line: int = 1) -> list[Array]:
    # NumPy moves one integer faster than two bfloat16.
    lanes = np.ascontiguousarray(_padded(columns, 2, BLOCK))
    return [lanes.view(f"u{depths_in_line * columns.itemsize}").swapaxes(1, 2)]


def _as_words(columns: Array) -> list[Array]:
    """See `csrc/words.h`."""
    numbers = columns.astype(np.float32)
    squares = np.einsum("pcd,pcd->pc", numbers, numbers, dtype=np.float64)
    scales = (np.sqrt(squares + 2.0**-100) / np.iinfo(np.int16).max).astype(np.float32)
    with np.errstate(invalid="ignore"):  # NaN or infinity reaches the result through the scale
        numbers /= scales[..., None]
        return [scales, *_as_lines(np.rint(numbers, out=numbers).astype(np.int16), 2)]


def _as_blocks(codes: Array, scales: Array, zeros: Array) -> list[Array]:
    if codes.shape[-1] == BLOCK:
        fours: Array = np.ascontiguousarray(codes).view(np.uint32)
    else:
        fours = np.ascontiguousarray(split_nibbles(codes)).view(np.uint32)
        fours = fours[..., ::2] | fours[..., 1::2] << 4
    return [np.moveaxis(field, 1, -1) for field in (scales.astype(np.float16), zeros, fours)]


def _as_rotated_bytes(columns: Array) -> list[Array]:
    return rotated_bytes(_padded(columns, 2, BLOCK))


def _as_paired_nibbles(*fields: Array) -> list[Array]:
    return paired_nibbles(*(_padded(field, 2, 2) for field in fields))


_IN_PAIRS = _Layout(_numbers, partial(_as_lines, depths_in_line=2), 2 * BLOCK)
_LAYOUTS = {
    "float32": _Layout(_numbers, _as_lines, 4 * BLOCK),
    "float16": _Layout(_numbers, _as_lines, 2 * BLOCK),
    "bfloat16": _IN_PAIRS,
    "bfloat16 dot": _IN_PAIRS._replace(read=_bfloats),
    "int16": _Layout(_numbers, _as_words, 2 * BLOCK, scale_bytes=4),
    "int8": _Layout(_blocks, _as_blocks, BLOCK + 3),
    "int4": _Layout(_blocks, _as_blocks, BLOCK // 2 + 3),
    "int8 short": _Layout(_unrounded, _as_rotated_bytes, BLOCK + 2, scale_bytes=4),
    "int4 short": _Layout(_blocks, _as_paired_nibbles, BLOCK + 6, 2 * BLOCK, scale_bytes=4),
    "int8 amx": _Layout(_unrounded, None, 2 * BLOCK, 2 * BLOCK, scale_bytes=4),
    "int4 amx": _Layout(_unrounded, None, BLOCK + 4, 2 * BLOCK, scale_bytes=4),
}
