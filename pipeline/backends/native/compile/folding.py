"""Operators in NumPy, for the nodes that need no token: those on constants, masks and shapes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, require
from greenroom.kernels.rounding import ceil_div
from greenroom.pipeline.backends.native.compile.values import Probed, is_float

Attributes = dict[str, Any]

_MAX_GROWTH = 2**26  # in numbers; it stops a mask of [context, context] from filling the memory


def axes_of(attributes: Attributes, axes: Array | None) -> tuple[int, ...] | None:
    """Older opsets have an attribute where newer ones have an input."""
    found = attributes.get("axes", axes)
    return None if found is None else tuple(map(int, np.ravel(found)))


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if is_float(x.dtype) and x.itemsize < 4 else x


def _converted(x: Array, dtype: np.dtype[Any]) -> Array:
    # The kernels widen as they read, so a 16-bit weight stays 16 bits.
    stays = dtype == np.float32 and is_float(x.dtype) and x.itemsize == 2
    return x if stays else x.astype(dtype, copy=False)


def _grown(*shapes: Any) -> tuple[int, ...]:
    shape = np.broadcast_shapes(*map(tuple, shapes))
    require(math.prod(shape) <= _MAX_GROWTH, "its result is too large")
    return shape


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(_: Attributes, *inputs: Array) -> Any:
        if sum(x.size > 1 for x in inputs) > 1 and len({x.shape for x in inputs}) > 1:
            _grown(*(x.shape for x in inputs))
        return function(*map(_widened, inputs))

    return apply


def _divide(x: Array, y: Array) -> Any:
    return x / y if is_float(x.dtype) else np.trunc(x / y).astype(x.dtype)


def _reshape(attributes: Attributes, x: Array, shape: Array) -> Array:
    copies_zeros = not attributes.get("allowzero")
    return x.reshape([x.shape[i] if n == 0 and copies_zeros else n for i, n in enumerate(shape)])


def _slice(
    _: Attributes,
    x: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    ranges = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        ranges[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(ranges)]


def _split(attributes: Attributes, x: Array, sizes: Any = None) -> list[Array]:
    axis, parts = attributes.get("axis", 0), attributes["num_outputs"]
    sizes = attributes.get("split", sizes)
    if sizes is None:
        return np.split(x, np.arange(1, parts) * ceil_div(x.shape[axis], parts), axis)
    require(sum(sizes) == x.shape[axis], "the parts do not add up")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _tile(_: Attributes, x: Array, repeats: Array) -> Array:
    _grown(x.shape * repeats)
    return np.tile(x, repeats)


def _constant_of_shape(attributes: Attributes, shape: Array) -> Array:
    value = numpy_helper.to_array(attributes["value"]) if "value" in attributes else np.float32(0)
    return np.broadcast_to(value.reshape(()), _grown(shape))


def _range(_: Attributes, start: Array, end: Array, step: Array) -> Array:
    _grown([max(0, int((end.item() - start.item()) / step.item()))])
    return np.arange(start.item(), end.item(), step.item(), dtype=start.dtype)


def _cumsum(attributes: Attributes, x: Array, axis: Array) -> Array:
    require(not any(attributes.values()), "it is exclusive or reversed")
    return np.cumsum(x, axis.item())


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(attributes: Attributes, x: Array, axes: Array | None = None) -> Any:
        require(not attributes.get("noop_with_empty_axes"), "noop_with_empty_axes is not supported")
        keep = attributes.get("keepdims", 1)
        return function(_widened(x), axes_of(attributes, axes) or None, keepdims=keep)

    return apply


# These only move the numbers of their first input, so they serve per-token tensors too.
MOVES: dict[str, Callable[..., Any]] = {
    "Reshape": _reshape,
    "Transpose": lambda a, x: x.transpose(a.get("perm")),
    "Squeeze": lambda a, x, axes=None: x.squeeze(axes_of(a, axes)),
    "Unsqueeze": lambda a, x, axes=None: np.expand_dims(x, axes_of(a, axes) or ()),
    "Expand": lambda _, x, shape: np.broadcast_to(x, _grown(x.shape, shape)),
    "Gather": lambda a, x, indices: np.take(x, indices, a.get("axis", 0)),
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
}

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Cos": np.cos,
    "Sin": np.sin,
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
}

FOLDS: dict[str, Callable[..., Any]] = {
    **MOVES,
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "Clip": lambda _, x, low=None, high=None: np.clip(_widened(x), low, high),
    "Identity": lambda _, x: x,
    "Cast": lambda a, x: _converted(x, helper.tensor_dtype_to_np_dtype(a["to"])),
    "CastLike": lambda _, x, model: _converted(x, model.dtype),
    "Concat": lambda a, *xs: np.concatenate([_widened(x) for x in xs], a["axis"]),
    "Shape": lambda a, x: np.array(x.shape[a.get("start") : a.get("end")], np.int64),
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "CumSum": _cumsum,
    "Trilu": lambda a, x, k=0: (np.triu if a.get("upper", 1) else np.tril)(x, int(k)),
    "ReduceSum": _reduction(np.sum),
    "ReduceMax": _reduction(np.max),
}


def evaluate(
    operator: str, attributes: Attributes, inputs: Sequence[Constant | Probed | None]
) -> list[list[Array]]:
    """Each output's value for each probe; just one value, if all inputs are constants."""

    def outputs(probe: int) -> list[Array]:
        arrays = [x and (x.array if isinstance(x, Constant) else x.samples[probe]) for x in inputs]
        with np.errstate(all="ignore"):
            result = FOLDS[operator](attributes, *arrays)
        return list(map(np.asarray, result if isinstance(result, list) else [result]))

    probes = max((len(x.samples) for x in inputs if isinstance(x, Probed)), default=1)
    return list(map(list, zip(*map(outputs, range(probes)), strict=True)))


def settled(samples: Sequence[Array], name: str | None) -> Constant | Probed:
    """What no length changes, such as the size of a head, is a constant."""
    is_constant = all(np.array_equal(samples[0], sample) for sample in samples[1:])
    return Constant(name, samples[0]) if is_constant else Probed(tuple(samples))
