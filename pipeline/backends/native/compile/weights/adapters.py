"""Giving each product the adapters that change it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from greenroom.kernels.plan import Adapters, Factors, Linear, LowRank, Normalize, Op, Rows, Weight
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
        new += (
            _with_adapters(op, factors)
            if isinstance(op, Linear) and any(map(any, factors))
            else [op]
        )
        unplaced -= set(names)
    if unplaced:
        raise DeclinedError(f"an adapter changes {min(unplaced)!r}, which is not a plain product")
    return new


def _with_adapters(op: Linear, factors: tuple[tuple[Factors | None, ...], ...]) -> list[Op]:
    adapters = Adapters(op.x.width, tuple(w.shape[1] for w in op.weights), op.gated, factors)
    x, low = Rows.new(op.x.width) if op.norm else op.x, Rows.new(adapters.low_width)
    norms = [Normalize(op.x, op.norm, x)] if op.norm else []
    return [*norms, LowRank(x, adapters, low), replace(op, low=low, adapters=adapters)]
