"""Which weights `int8` and `int4` quantise."""

from collections.abc import Iterable
from dataclasses import replace

from greenroom.kernels.plan import Constant, Linear, Op, Ops, Plan, Weight
from greenroom.kernels.quantize import quantized
from greenroom.pipeline.options import Precision

BITS: dict[Precision, int] = {"int8": 8, "int4": 4}
# Narrower products are routers and gates: they cost nothing, and their errors are magnified.
_FEWEST_COLUMNS = 64


def at_precision(plan: Plan, precision: Precision) -> Plan:
    """Weights that came quantised stay as they are, and so do tables, of which little is read."""
    if precision not in BITS:
        return plan
    bits = BITS[precision]
    # No later layer averages out the errors of the product that gives the logits.
    last = [op for op in plan.head if isinstance(op, Linear)][-1:]

    def convert(ops: Iterable[Op]) -> Ops:
        return tuple(_with_bits(op, 8 if op in last else bits) for op in ops)

    return replace(plan, body=convert(plan.body), head=convert(plan.head))


def _with_bits(op: Op, bits: int) -> Op:
    def convert(weight: Weight) -> Weight:
        return quantized(weight, bits) if isinstance(weight, Constant) else weight

    if isinstance(op, Linear) and op.out.width >= _FEWEST_COLUMNS:
        return replace(op, weights=tuple(map(convert, op.weights)))
    return op
