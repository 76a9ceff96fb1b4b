"""Recognising an attention mask by what it computes."""

from collections.abc import Sequence

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, require
from greenroom.pipeline.backends.native.compile.rules.node import Input, expect
from greenroom.pipeline.backends.native.compile.values import Probe, Probed

_HIDING = -1e4  # a score with this added, or less, has no weight


def causal(probe: Probe, window: int | None = None) -> Array:
    """Which keys each new token sees, as [new, total]."""
    age = np.arange(probe.past, probe.total)[:, None] - np.arange(probe.total)
    seen: Array = (age >= 0) & (age < (window or probe.total))
    return seen


def window_behind(probes: Sequence[Probe], mask: Input, *, is_causal: bool) -> int | None:
    """The window of `mask`, on top of the operator's own causality. Any other mask is refused."""
    seen = [
        _seen(mask, number, probe) & (causal(probe) if is_causal else True)
        for number, probe in enumerate(probes)
    ]
    reach = int(seen[-1][0, -1].sum())
    window = reach if reach < probes[-1].total else None
    agrees = all((s == causal(probe, window)).all() for s, probe in zip(seen, probes, strict=True))
    require(agrees, "its mask is neither causal nor a sliding window")
    return window


def _seen(mask: Input, number: int, probe: Probe) -> Array:
    """[heads or 1, new, total]"""
    if mask is None:
        values = np.ones(1, bool)
    elif isinstance(mask, Constant):
        values = mask.array
    else:
        values = expect(mask, Probed, "the mask").samples[number]
    if values.dtype != bool:
        added = values.astype(np.float32)
        require(((added == 0) | (added <= _HIDING)).all(), "its mask is a bias on the scores")
        values = added == 0
    shape = np.broadcast_shapes(values.shape, (probe.new, probe.total))
    return np.broadcast_to(values, shape).reshape(-1, probe.new, probe.total)
