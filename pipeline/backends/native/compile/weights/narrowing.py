"""Exporters widen 16-bit checkpoints to float32. Undoing that halves what a step reads."""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import (
    Constant,
    Experts,
    Linear,
    Op,
    with_weights,
)

_NUMBERS_AT_ONCE = 1 << 18


def narrowed(op: Op) -> Op:
    """With 16-bit weights, if these hold every one of its numbers exactly."""
    products = op.products if isinstance(op, Experts) else [op] if isinstance(op, Linear) else []
    if not products or products[0].format != "float32":
        return op
    arrays = [w.array for product in products for w in product.weights if isinstance(w, Constant)]
    if all(_holds_throughout(_fits_bfloat16, array) for array in arrays):
        return with_weights(op, partial(_converted, "bfloat16", _upper_halves))
    if all(_holds_throughout(_fits_float16, array) for array in arrays):
        return with_weights(op, partial(_converted, "float16", lambda a: a.astype(np.float16)))
    return op


def _converted(label: str, convert: Callable[[Array], Array], weight: Constant) -> Constant:
    return Constant(weight.name and f"{weight.name} as {label}", convert(weight.array))


def _holds_throughout(test: Callable[[Array], bool], matrix: Array) -> bool:
    """A few lines at a time, so that true float32 is told at once."""
    lines = matrix if matrix.strides[0] >= matrix.strides[1] else matrix.T
    step = max(1, _NUMBERS_AT_ONCE // lines.shape[1])
    return all(test(lines[first : first + step]) for first in range(0, len(lines), step))


def _fits_bfloat16(numbers: Array) -> bool:
    return not np.bitwise_or.reduce(numbers.view(np.uint32), axis=None) & 0xFFFF


def _fits_float16(numbers: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(np.float16), numbers)


def _upper_halves(matrix: Array) -> Array:
    halves: Array = matrix[..., None].view(ml_dtypes.bfloat16)
    return halves[..., 1]  # a view, so it costs no memory
