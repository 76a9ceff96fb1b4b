"""Putting a LowRank before each product that an adapter changes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from greenroom.kernels.plan import Factors, Linear, LowRank, Normalize, Op, Rows, Weight
from greenroom.pipeline.backends.seams import DeclinedError


def adapted(
    ops: Sequence[Op], results: Mapping[Weight, str], changes: Sequence[Mapping[str, Factors]]
) -> list[Op]:
    """`results` and each adapter's `changes` name a product by the tensor that it gives.

    It follows the fusing, so that the base's products, and their bits, are as without adapters.
    """
    unplaced = {name for own in changes for name in own}
    new: list[Op] = []
    for op in ops:
        names = [results.get(w, "") for w in op.weights] if isinstance(op, Linear) else []
        factors = tuple(tuple(map(own.get, names)) for own in changes)
        if not isinstance(op, Linear) or not any(map(any, factors)):
            new.append(op)
            continue
        x, widths = op.x, tuple(weight.shape[1] for weight in op.weights)
        if op.norm:
            new.append(Normalize(x, op.norm, x := Rows.new(x.width)))
        addend = Rows.new(sum(widths))
        new += LowRank(x, widths, factors, addend, op.bias), replace(op, bias=None, addend=addend)
        unplaced -= set(names)
    if unplaced:
        raise DeclinedError(f"an adapter changes {min(unplaced)!r}, which is not a plain product")
    return new
