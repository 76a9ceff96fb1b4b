"""Weights in the panel layout of `csrc/tile.h`, cached on disk and memory-mapped."""

import hashlib
import logging
import mmap
import os
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import ml_dtypes
import numpy as np
from filelock import FileLock

from greenroom.kernels.cpu import memory
from greenroom.kernels.plan import Array, Linear

logger = logging.getLogger(__name__)

PANEL = 32
LAYOUT_VERSION = 1


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded_shape(op: Linear) -> tuple[int, int]:
    columns = 2 * op.out.width if op.gated else op.out.width
    return round_up(op.x.width, PANEL), round_up(columns, PANEL)


def packed_bytes(op: Linear) -> int:
    depth, columns = _padded_shape(op)
    return depth * columns * op.dtype.itemsize


def pack(op: Linear) -> Array:
    """The operation's weights as bytes: [panels][depth][PANEL], zero-padded."""
    depth, columns = _padded_shape(op)
    bits = np.dtype(f"u{op.dtype.itemsize}")  # NumPy moves integers faster than bfloat16
    weights = [weight.array.view(bits) for weight in op.weights]

    def padded(matrix: Array, width: int) -> Array:
        return np.pad(matrix, [(0, depth - len(matrix)), (0, width - matrix.shape[1])])

    if op.gated:
        halves = [padded(w, columns // 2).reshape(depth, -1, PANEL // 2) for w in weights]
        matrix = np.concatenate(halves, axis=2)
    else:
        matrix = padded(np.hstack(weights), columns)
    depths_in_line = 2 if op.dtype == ml_dtypes.bfloat16 else 1
    lines = matrix.reshape(-1, depths_in_line, columns // PANEL, PANEL)
    return np.ascontiguousarray(lines.transpose(2, 0, 3, 1)).reshape(-1).view(np.uint8)


def load_packed(ops: Sequence[Linear], folder: Path | None) -> list[Array]:
    """Each operation's panels. `folder` belongs to one set of weights; replicas share its files."""
    offsets = [0, *accumulate(map(packed_bytes, ops))]
    names = [[weight.name for weight in op.weights] for op in ops]
    blob = None
    if ops and folder and all(map(all, names)):
        recipe = repr((LAYOUT_VERSION, names, offsets, [op.gated for op in ops]))
        path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.panels"
        try:
            blob = _map_file(path, ops, offsets[-1])
        except OSError as error:
            logger.warning("packed weights stay in memory: cannot write %s (%s)", path, error)
    if blob is None:
        blob = memory.untouched_zeros((offsets[-1],), np.uint8)
        for op, start in zip(ops, offsets, strict=False):
            blob[start : start + packed_bytes(op)] = pack(op)
    return np.split(blob, offsets[1:])[:-1]


def _map_file(path: Path, ops: Sequence[Linear], size: int) -> Array:
    def is_whole() -> bool:
        return path.is_file() and path.stat().st_size == size

    if not is_whole():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_whole():
                _write_atomically(path, ops)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)


def _write_atomically(path: Path, ops: Sequence[Linear]) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            for op in ops:
                file.write(pack(op).data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
