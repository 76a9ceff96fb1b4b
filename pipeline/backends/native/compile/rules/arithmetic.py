"""Products, look-ups and elementwise functions."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Rows, require
from greenroom.pipeline.backends.native.compile.folding import FOLDS
from greenroom.pipeline.backends.native.compile.rules import views
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect, vector
from greenroom.pipeline.backends.native.compile.rules.scaled import as_weight
from greenroom.pipeline.backends.native.compile.values import (
    MAX_EXACT_INTEGER,
    PerToken,
    Scaled,
    is_float,
)


def number(value: float) -> Constant:
    return Constant(None, np.array(value, np.float32))


def matmul(node: Node, x: Input, weight: Input) -> list[Input]:
    if isinstance(weight, PerToken) and len(weight.dims) == 2:
        return [_mix(node, x, weight)]
    matrix: plan.Weight
    if isinstance(weight, Scaled) and weight.is_transposed:
        matrix = as_weight(weight.parts, weight.block)
    else:
        matrix = expect(weight, Constant, "the right side")
    require(len(matrix.shape) == 2, "it is not rows by a matrix")
    x = vector(node.entered(x, matrix.shape[0]), "the left side")
    out = x.like(matrix.shape[1])
    node.emit(plan.Linear(x.rows, (matrix,), out.rows))
    return [out]


def _mix(node: Node, left: Input, parts: PerToken) -> PerToken:
    """A product of small matrices within each token."""
    weights: Rows | Constant
    if isinstance(left, PerToken):
        require((left.lead, left.fold) == (parts.lead, parts.fold), "the operands' axes differ")
        weights, shape = left.rows, left.dims
    else:
        weights = expect(left, Constant, "the left side")
        shape = weights.shape
    is_within = parts.is_batched and shape[1:] == parts.dims[:1]
    require(is_within, "it is not a product of matrices within a token")
    out = PerToken.new((shape[0], parts.dims[1]), parts.dtype)
    node.emit(plan.Mix(parts.rows, weights, out.rows, sums=shape[0]))
    return out


def apply(function: str, node: Node, *inputs: Input) -> PerToken:
    """One of the plan's elementwise functions, with NumPy's broadcasting."""
    # Against a row of several numbers, whatever broadcasts is as wide as that or can be made so.
    for x in inputs:
        if isinstance(x, PerToken) and x.is_batched and x.dims == (x.rows.width,) != (1,):
            inputs = tuple(node.entered(other, *x.dims) for other in inputs)
    operands = [x if isinstance(x, PerToken) else expect(x, Constant, "an operand") for x in inputs]
    varying = [x for x in operands if isinstance(x, PerToken)]
    constants = [x.array for x in operands if isinstance(x, Constant)]
    fold, trailing = varying[0].fold, len(varying[0].dims)
    is_aligned = all((x.fold, len(x.dims)) == (fold, trailing) for x in varying)
    require(is_aligned, "the operands' axes differ")
    on_tokens = [a.shape[-trailing - 1] for a in constants if a.ndim > trailing]
    require(set(on_tokens) <= {1}, "a constant spans tokens")
    integers = [a for a in constants if not is_float(a.dtype)]
    is_exact = all(np.abs(a.astype(float)).max(initial=0) <= MAX_EXACT_INTEGER for a in integers)
    require(is_exact, "an integer is too large for float32 to hold")

    shape = np.broadcast_shapes(*(x.shape(1) for x in varying), *(a.shape for a in constants))
    axis = len(shape) - trailing - 1
    dtype = _result_type(function, operands)
    out = PerToken.new(shape[axis + 1 :], dtype, fold, shape[:axis])

    def spread(x: PerToken | Constant) -> Rows | Constant:
        if isinstance(x, Constant):
            fits = x.array.size in (1, out.rows.width)
            return x if fits else Constant(None, np.broadcast_to(x.array, shape).ravel())
        if x.rows.width in (1, out.rows.width):
            return x.rows
        columns = np.arange(x.rows.width).reshape(x.shape(1))
        return views.select(node, x.rows, np.broadcast_to(columns, shape).ravel())

    node.emit(plan.Map(function, tuple(map(spread, operands)), out.rows))
    return out


def _result_type(function: str, operands: list[PerToken | Constant]) -> np.dtype[Any]:
    if function in ("equal", "less"):
        return np.dtype(bool)
    typed = operands[function == "where"]
    dtype = typed.dtype if isinstance(typed, PerToken) else typed.array.dtype
    require(is_float(dtype) or function not in ("mul", "div"), "it is not exact on integers")
    return dtype


def elementwise(function: str, node: Node, *inputs: Input) -> list[Input]:
    return [apply(function, node, *inputs)]


def clip(node: Node, x: Input, low: Input = None, high: Input = None) -> list[Input]:
    require(not node.attributes, "its bounds are attributes")
    if low and high:
        return [apply("clip", node, x, low, high)]
    for function, bound in (("max", low), ("min", high)):
        x = apply(function, node, x, bound) if bound else x
    return [x]


def gelu(node: Node, x: Input, bias: Input = None) -> list[Input]:
    form = node.settings(approximate=["none", "tanh"])["approximate"]
    function = "gelu_tanh" if form == "tanh" or node.operator.endswith("FastGelu") else "gelu"
    return [apply(function, node, apply("add", node, x, bias) if bias else x)]


def swish(default_alpha: float, node: Node, x: Input) -> list[Input]:
    if (alpha := node.attributes.get("alpha", default_alpha)) == 1:
        return [apply("silu", node, x)]
    return [apply("mul", node, x, apply("sigmoid", node, apply("mul", node, x, number(alpha))))]


def cast(node: Node, x: Input) -> list[Input]:
    return [_converted(x, helper.tensor_dtype_to_np_dtype(node.attributes["to"]))]


def cast_like(node: Node, x: Input, model: Input) -> list[Input]:
    dtype = (
        model.array.dtype if isinstance(model, Constant) else expect(model, PerToken, "it").dtype
    )
    if isinstance(x, Constant):
        return [replace(x, array=FOLDS["CastLike"]({}, x.array, np.empty(0, dtype)))]
    return [_converted(x, dtype)]


def _converted(x: Input, dtype: np.dtype[Any]) -> PerToken:
    x = expect(x, PerToken, "the input")
    keeps_integers = dtype.kind == "i" and dtype.itemsize >= 4 and not is_float(x.dtype)
    # Rows stay float32, so a cast to 16 bits only forgoes a rounding.
    is_harmless = dtype in (*plan.WEIGHT_DTYPES, np.float64, x.dtype) or keeps_integers
    require(is_harmless, "it would change the values")
    return replace(x, dtype=dtype)


def gather(node: Node, table: Input, index: Input) -> list[Input]:
    if not isinstance(index, PerToken):
        return views.take(node, table, index)
    table = expect(table, Constant, "the table")
    require(node.attributes.get("axis", 0) == 0 and table.array.ndim == 2, "it does not pick rows")
    rows = look_up(node, table, index.rows)
    return [PerToken(rows, index.dims + table.shape[1:], table.array.dtype, index.fold, index.lead)]


def look_up(node: Node, table: Constant, index: Rows) -> Rows:
    """Once, however many layers read their angles from the table."""
    gather = plan.Gather(table, index, Rows.new(index.width * table.shape[-1]))
    return node.tape.once((table, index), partial(node.emit, gather))


def cumsum(node: Node, x: Input, axis: Input) -> list[Input]:
    x = expect(x, PerToken, "the input")
    require(not any(node.attributes.values()), "it is exclusive or reversed")
    along = expect(axis, Constant, "the axis").array.item() % x.rank
    require(along == len(x.lead), "it is not over tokens")
    return [replace(x, rows=node.emit(plan.CumSum(x.rows, Rows.new(x.rows.width))))]
