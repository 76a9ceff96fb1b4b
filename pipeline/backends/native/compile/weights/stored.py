"""Weights that are quantised at load, kept on disk for a target that caches no packed copy."""

import os
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Plan, with_weights
from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.blocks import BLOCK, Blocks, Quantized
from greenroom.kernels.weights.disk_cache import cached_bytes
from greenroom.kernels.weights.quantize import recall_balances
from greenroom.kernels.weights.threads import results_in_order

_THREADS = min(8, os.cpu_count() or 1)  # each holds the blocks of two matrices


def with_stored_blocks(plan: Plan, folder: Path | None) -> Plan:
    """All go into one file, which is written when the first is loaded."""
    weights = {
        weight.name: weight
        for op in plan.products
        for weight in op.weights
        if isinstance(weight, Quantized) and weight.unrounded and weight.name
    }
    if folder is None or not weights:
        return plan
    recall_balances(plan.products, folder)
    offsets = [0, *accumulate(weight.nbytes for weight in weights.values())]
    starts = dict(zip(weights, offsets, strict=False))

    @cache
    def file() -> Array | None:
        loaded = results_in_order((weight.load for weight in weights.values()), _THREADS)
        arrays = (part.reshape(-1).view(np.uint8) for blocks in loaded for part in blocks)
        return cached_bytes(folder, (list(weights), offsets), ".blocks", arrays, offsets[-1])

    def load(weight: Quantized, start: int) -> Blocks:
        return weight.load() if (data := file()) is None else _blocks_in(data[start:], weight)

    def stored(weight: Quantized) -> Quantized:
        if weight.name is None or weight.name not in starts:
            return weight
        return replace(weight, load=partial(load, weight, starts[weight.name]))

    return plan.with_layers(lambda op: with_weights(op, recode=stored))


def _blocks_in(data: Array, weight: Quantized) -> Blocks:
    lines, count = weight.lines, weight.lines * ceil_div(weight.depth, BLOCK)
    code_bytes = BLOCK * weight.bits // 8
    codes, scales, zeros, _ = np.split(data, count * np.cumsum([code_bytes, 2, 1]))
    return Blocks(
        codes.reshape(lines, -1, code_bytes),
        scales.view(np.float16).reshape(lines, -1),
        zeros.reshape(lines, -1),
    )
