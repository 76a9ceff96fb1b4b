"""The number format of each weight, at each precision."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import (
    Constant,
    Experts,
    Linear,
    LowRank,
    Op,
    Ops,
    Plan,
    Softmax,
    TopK,
    Weight,
)
from greenroom.kernels.weights.blocks import Quantized
from greenroom.kernels.weights.quantize import balanced, quantized, rescaled, rounded

if TYPE_CHECKING:  # `make gpu-check` runs where pydantic may be absent
    from greenroom.pipeline.options import Precision

BITS: dict["Precision", int] = {"int8": 8, "int4": 4}
_FEWEST_COLUMNS = 64
_NUMBERS_AT_ONCE = 1 << 18


def at_precision(plan: Plan, precision: "Precision") -> Plan:
    """Weights that came as integers stay as they are, and so do tables, of which little is read."""
    # No later layer averages out the errors of the product that gives the logits.
    last = [op for op in plan.head if isinstance(op, Linear)][-1:]
    spared = delicate_products(plan.ops)
    in_16_bits = {each: replace(each, format="float16") for each in plan.adapters}

    def convert(op: Op) -> Op:
        if precision not in BITS or op in spared:
            return _narrowed(op)
        bits = 8 if op in last else BITS[precision]
        op = with_weights(op, partial(quantized, bits=bits), partial(_rounded_again, bits))
        if isinstance(op, Experts):  # they share their input, so none can have it rescaled
            return replace(op, weights=tuple(balanced(w, may_rescale=False) for w in op.weights))
        return rescaled(op) if isinstance(op, Linear) else op

    def with_narrow_adapters(op: Op) -> Op:
        if isinstance(op, LowRank | Linear) and op.adapters and precision != "f32":
            return replace(op, adapters=in_16_bits[op.adapters])
        return op

    def stage(ops: Ops) -> Ops:
        return tuple(map(with_narrow_adapters, map(convert, ops)))

    return replace(plan, prime=stage(plan.prime), body=stage(plan.body), head=stage(plan.head))


def delicate_products(ops: Sequence[Op]) -> set[Op]:
    """Gates and routers: they cost nothing, and their errors are magnified."""
    routing = {op.x.buffer for op in ops if isinstance(op, TopK | Softmax)}
    return {
        op
        for op in ops
        if isinstance(op, Linear)
        if op.out.buffer in routing or all(w.shape[1] < _FEWEST_COLUMNS for w in op.weights)
    }


def _rounded_again(bits: int, weight: Quantized) -> Quantized:
    if weight.exact and bits != weight.bits:
        return rounded(weight.name, weight.shape, weight.exact, bits)
    return weight


def with_weights(
    op: Op,
    convert: Callable[[Constant], Weight],
    recode: Callable[[Quantized], Weight] = lambda weight: weight,
) -> Op:
    def each(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(convert(w) if isinstance(w, Constant) else recode(w) for w in weights)

    if isinstance(op, Experts):
        return replace(op, weights=tuple(map(each, op.weights)))
    return replace(op, weights=each(op.weights)) if isinstance(op, Linear) else op


def _narrowed(op: Op) -> Op:
    """Exporters widen 16-bit checkpoints to float32. Undoing that halves what a step reads."""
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
