"""Recognising an attention mask by what it computes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, PlanError, require
from greenroom.pipeline.backends.native.compile.rules.node import Input, expect
from greenroom.pipeline.backends.native.compile.values import Probe, Probed

HIDING = -1e4  # a score with this added, or less, has no weight


class Reach(NamedTuple):
    """How far back a token sees, and whether it stops at itself or at its row's last key."""

    window: int | None = None
    is_causal: bool = False

    def on(self, probe: Probe) -> Array:
        """Which keys each new token sees, as [new, total]."""
        keys, own = np.arange(probe.total), np.arange(probe.past, probe.total)[:, None]
        last = own if self.is_causal else probe.last_keys[:, None]
        seen: Array = (keys <= last) & (keys > own - (self.window or probe.total))
        return seen


def reach_of(probes: Sequence[Probe], mask: Input, *, is_causal: bool) -> Reach:
    """That of `mask`, on top of the operator's own causality. Any other mask is refused."""
    seen = [
        _seen(mask, number, probe) & (Reach(is_causal=True).on(probe) if is_causal else True)
        for number, probe in enumerate(probes)
    ]
    behind = int(seen[-1][0, -1].sum())
    window = behind if behind < probes[-1].total else None
    for reach in (Reach(window, is_causal=True), Reach(window)):
        if all((keys == reach.on(probe)).all() for keys, probe in zip(seen, probes, strict=True)):
            return reach
    raise PlanError("its mask is neither causal nor a sliding window")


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
        require(((added == 0) | (added <= HIDING)).all(), "its mask is a bias on the scores")
        values = added == 0
    shape = np.broadcast_shapes(values.shape, (probe.new, probe.total))
    return np.broadcast_to(values, shape).reshape(-1, probe.new, probe.total)
