"""Nodes that need no token: those on constants alone, or on the attention mask."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from greenroom.kernels.plan import Array, Constant, require
from greenroom.pipeline.backends.native.values import PROBE_LENGTHS, FromMask, is_float

Attributes = dict[str, Any]


def axes_of(attributes: Attributes, axes: Array | None) -> tuple[int, ...] | None:
    """Older opsets have an attribute where newer ones have an input."""
    found = attributes.get("axes", axes)
    return None if found is None else tuple(map(int, np.ravel(found)))


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if is_float(x.dtype) and x.itemsize < 4 else x


def _cast(attributes: Attributes, x: Array) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(attributes["to"])
    # The kernels widen as they read, so a 16-bit weight stays 16 bits.
    return x if dtype == np.float32 and is_float(x.dtype) and x.itemsize == 2 else x.astype(dtype)


def _reshape(attributes: Attributes, x: Array, shape: Array) -> Array:
    copies_zeros = not attributes.get("allowzero")
    return x.reshape([x.shape[i] if n == 0 and copies_zeros else n for i, n in enumerate(shape)])


def _reduce_sum(attributes: Attributes, x: Array, axes: Array | None = None) -> Any:
    require(not attributes.get("noop_with_empty_axes"), "noop_with_empty_axes is not supported")
    keep = attributes.get("keepdims", 1)
    return np.sum(_widened(x), axes_of(attributes, axes) or None, keepdims=keep)


_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": lambda _, x: x,
    "Cast": _cast,
    "Reshape": _reshape,
    "Transpose": lambda a, x: x.transpose(a.get("perm")),
    "Squeeze": lambda a, x, axes=None: x.squeeze(axes_of(a, axes)),
    "Unsqueeze": lambda a, x, axes=None: np.expand_dims(x, axes_of(a, axes) or ()),
    "Concat": lambda a, *xs: np.concatenate([_widened(x) for x in xs], a["axis"]),
    "Gather": lambda a, x, indices: np.take(x, indices, a.get("axis", 0)),
    "Shape": lambda a, x: np.array(x.shape[a.get("start") : a.get("end")], np.int64),
    "ReduceSum": _reduce_sum,
    "Add": lambda _, x, y: _widened(x) + _widened(y),
    "Sub": lambda _, x, y: _widened(x) - _widened(y),
    "Mul": lambda _, x, y: _widened(x) * _widened(y),
}


def fold(
    op_type: str, attributes: Attributes, inputs: Sequence[Constant | FromMask], name: str
) -> Constant | FromMask:
    require(op_type in _FOLDS, "this operator is not supported on constants or masks")

    def evaluate(probe: int) -> Array:
        arrays = [x.array if isinstance(x, Constant) else x.samples[probe] for x in inputs]
        return np.asarray(_FOLDS[op_type](attributes, *arrays))

    if any(isinstance(x, FromMask) for x in inputs):
        return FromMask(tuple(map(evaluate, range(len(PROBE_LENGTHS)))))
    is_fixed = all(isinstance(x, Constant) and x.name for x in inputs)
    return Constant(name if is_fixed else None, evaluate(0))
