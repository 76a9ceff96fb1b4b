"""The number format of each layer's KV."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.plan import AppendKV, Attend, Cache, Linear, Plan, Rows

# Rounding to float16 moves a score by about 2^-12 of the length of its terms.
_LONGEST_ROUNDED_TERMS = 16

KvFormats = dict[Cache, np.dtype[Any]]


def kv_formats(plan: Plan, usual: DTypeLike) -> KvFormats:
    """float32 for keys that a large bias dwarfs, as in Qwen2.5's first layer.

    Their scores are small differences between large numbers, which rounding would swamp.
    """
    products = {op.out.buffer: op for op in plan.ops if isinstance(op, Linear)}
    scales = {op.cache: op.scale for op in plan.ops if isinstance(op, Attend)}

    def bias_in(rows: Rows, cache: Cache) -> Any:
        """[KV heads, heads of `rows` for each, columns]"""
        bias = np.zeros(rows.buffer.width)
        if (product := products.get(rows.buffer)) and product.bias:
            bias[product.out.offset :][: product.out.width] = product.bias.array.ravel()
        return bias[rows.offset :][: rows.width].reshape(cache.heads, -1, cache.head_size)

    formats = dict.fromkeys(plan.caches, np.dtype(usual))
    for op in plan.ops:
        if isinstance(op, AppendKV) and op.k_norm is None:
            terms = np.maximum(np.abs(bias_in(op.q, op.cache)), 1) * bias_in(op.k, op.cache)
            length = np.linalg.norm(terms, axis=-1).max() * scales.get(op.cache, 0)
            if length > _LONGEST_ROUNDED_TERMS:
                formats[op.cache] = np.dtype(np.float32)
    return formats
