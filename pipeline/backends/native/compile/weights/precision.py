"""The number format of each weight, at each precision."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from greenroom.kernels.plan import (
    Experts,
    Linear,
    LowRank,
    Op,
    Plan,
    Softmax,
    TopK,
    with_weights,
)
from greenroom.kernels.weights.blocks import Quantized
from greenroom.kernels.weights.quantize import balanced, quantized, rescaled, rounded
from greenroom.pipeline.backends.native.compile.weights.narrowing import narrowed

if TYPE_CHECKING:  # `make gpu-check` runs where pydantic may be absent
    from greenroom.pipeline.options import Precision

BITS: dict["Precision", int] = {"int8": 8, "int4": 4}
_FEWEST_COLUMNS = 64


def at_precision(plan: Plan, precision: "Precision") -> Plan:
    """Weights that came as integers stay as they are, and so do tables, of which little is read."""
    # No later layer averages out the errors of the product that gives the logits.
    last = [op for op in plan.head if isinstance(op, Linear)][-1:]
    spared = delicate_products(plan.ops)
    in_16_bits = {each: replace(each, format="float16") for each in plan.adapters}

    def convert(op: Op) -> Op:
        if precision not in BITS or op in spared:
            return narrowed(op)
        bits = 8 if op in last else BITS[precision]
        op = with_weights(op, partial(quantized, bits=bits), partial(_rounded_again, bits))
        if isinstance(op, Experts):  # they share their input, so none can have it rescaled
            return replace(op, weights=tuple(balanced(w, may_rescale=False) for w in op.weights))
        return rescaled(op) if isinstance(op, Linear) else op

    def with_narrow_adapters(op: Op) -> Op:
        if isinstance(op, LowRank | Linear) and op.adapters and precision != "f32":
            return replace(op, adapters=in_16_bits[op.adapters])
        return op

    return plan.with_layers(lambda op: with_narrow_adapters(convert(op)))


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
