"""The number format of each layer's KV."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import AppendKV, Attend, Cache, Linear, Plan, Rows
from greenroom.kernels.weights.blocks import BLOCK

# Rounding moves a score by a share of the length of its terms: about 2^-9 in 8 bits or bfloat16,
# and 2^-12 in float16. So each has a length past which it hands over to the next.
_LONGEST_TERMS = {"int8": (2, np.float16), "bfloat16": (2, np.float16), "float16": (16, np.float32)}

KvFormats = dict[Cache, np.dtype[Any]]


def usual_kv(*, exact: bool, byte_kv: bool, otherwise: DTypeLike = np.float16) -> np.dtype[Any]:
    return np.dtype(np.int8 if byte_kv else np.float32 if exact else otherwise)


def as_stored(heads: Array, dtype: np.dtype[Any]) -> Array:
    """In 8 bits, each BLOCK columns of a head are multiples of a 127th of their largest."""
    if dtype != np.int8:
        return heads.astype(dtype)
    blocks = np.split(heads, range(BLOCK, heads.shape[-1], BLOCK), axis=-1)
    scales = (np.abs(block).max(-1, keepdims=True) / np.float32(127) for block in blocks)
    pairs = zip(blocks, scales, strict=True)
    return np.concatenate([np.rint(x / np.where(s, s, 1)) * s for x, s in pairs], axis=-1)


def kv_formats(plan: Plan, usual: DTypeLike) -> KvFormats:
    """A wider one for keys that a large bias dwarfs, as in Qwen2.5's first layer.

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
            for name, (longest, wider) in _LONGEST_TERMS.items():
                if formats[op.cache].name == name and length > longest:
                    formats[op.cache] = np.dtype(wider)
    return formats
