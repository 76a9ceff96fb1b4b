"""What each operation computes for one row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, Norm, Rows
from greenroom.kernels.weights.blocks import Quantized


def floats(constant: ops.Weight) -> Array:
    if isinstance(constant, Quantized):
        return constant.matrix()
    return constant.array.astype(np.float32, copy=False)


def entry(table: ops.Weight, index: int) -> Any:
    if isinstance(table, Quantized):
        return table.load().lines([index]).widen()[0, : table.depth]
    return table.array[index]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_erfc = np.vectorize(math.erfc, otypes=[np.float32])

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "copy": np.copy,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "equal": np.equal,
    "where": np.where,
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(0, x),
    "max": np.maximum,
    "min": np.minimum,
    "cos": lambda x: np.cos(x, dtype=float),
    "sin": lambda x: np.sin(x, dtype=float),
    "floor": np.floor,
    "log": np.log,
    "clip": np.clip,
}


def _runs(x: Array, norm: Norm) -> Array:
    runs = x.reshape(-1, norm.size)
    return runs - runs.mean(axis=1, keepdims=True) if norm.centered else runs


def norm_scale(x: Array, norm: Norm) -> Array:
    scale: Array = 1 / np.sqrt(np.mean(_runs(x, norm) ** 2, axis=1) + norm.epsilon)
    return scale


def normalize(x: Array, norm: Norm | None) -> Array:
    if norm is None:
        return x
    if norm.only_weighs:
        return np.multiply(x, floats(norm.weight))
    groups, scale = _runs(x, norm), norm_scale(x, norm)[:, np.newaxis]
    result: Array = groups * scale * floats(norm.weight) + (floats(norm.bias) if norm.bias else 0)
    return result.reshape(x.shape)


def prepare_heads(
    op: ops.Rotate | ops.AppendKV, heads: Array, norm: Norm | None, get: Callable[[Rows], Array]
) -> Array:
    heads = normalize(heads, norm)
    if not (op.cos and op.sin):
        return heads
    cos, sin, pairs = get(op.cos), get(op.sin), np.arange(op.cos.width)
    first = 2 * pairs if op.interleaved else pairs
    second = first + (1 if op.interleaved else len(pairs))
    rotated = heads.copy()
    rotated[:, first] = heads[:, first] * cos - heads[:, second] * sin
    rotated[:, second] = heads[:, second] * cos + heads[:, first] * sin
    return rotated


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = weights / weights.sum(axis=-1, keepdims=True)
    return result


def top_k(x: Array, count: int) -> Array:
    x = np.where(np.isnan(x), -np.inf, x)
    columns = np.argsort(-x, kind="stable")[:count]
    return np.concatenate([x[columns], columns])


def product(
    op: ops.Linear, x: Array, swiglu: ops.Swiglu | None = None, low: Array | None = None
) -> Array:
    y: Array = np.hstack([x @ floats(weight) for weight in op.weights])
    if op.bias:
        y += floats(op.bias)
    if op.adapters and low is not None:
        y += _raised(op.adapters, low)
    activate = FUNCTIONS[op.activation or "copy"]
    if not op.gated:
        return activate(y)
    gate, up = np.split(y, 2, axis=-1)
    if not swiglu:
        return FUNCTIONS["mul"](activate(gate), up)
    gate, up = np.minimum(gate, swiglu.limit), up.clip(-swiglu.limit, swiglu.limit)
    result: Array = gate * _sigmoid(swiglu.alpha * gate) * (up + swiglu.beta)
    return result


def low_rank(adapters: ops.Adapters, x: Array, numbers: Array) -> Array:
    """For several rows, with each one's adapter."""
    low = np.zeros((len(x), adapters.low_width), np.float32)
    for number in filter(None, np.unique(numbers)):
        downs = [factors.load()[0] for factors in adapters.factors[number - 1] if factors]
        down = np.hstack([np.empty((adapters.depth, 0)), *downs])
        low[numbers == number, : down.shape[1]] = x[numbers == number] @ down
    low[:, -1] = numbers
    return low


def _raised(adapters: ops.Adapters, low: Array) -> Array:
    y = np.zeros((len(low), sum(adapters.widths)), np.float32)
    parts = np.split(y, np.cumsum(adapters.widths)[:-1], axis=1)
    for number in filter(None, np.unique(low[:, -1])):
        is_own, end = low[:, -1] == number, 0
        for part, factors in zip(parts, adapters.factors[int(number) - 1], strict=True):
            if factors:
                part[is_own] = low[is_own, end : (end := end + factors.rank)] @ factors.load()[1]
    return y


def experts(op: ops.Experts, x: Array, choices: Array) -> Array:
    inputs = np.broadcast_to(x.reshape(-1, op.depth), (len(choices), op.depth))
    chosen = [op.products[int(n) if 0 <= n < len(op.products) else 0] for n in choices]
    return np.concatenate([product(*own, op.swiglu) for own in zip(chosen, inputs, strict=True)])


def convolve(op: ops.Convolve, state: Array, x: Array) -> Array:
    window = np.vstack([state.reshape(-1, len(x)), x])
    state[:] = window[1:].ravel()
    y: Array = (window * floats(op.weight)).sum(axis=0) + (floats(op.bias) if op.bias else 0)
    return FUNCTIONS["silu"](y) if op.silu else y


def delta_rule(op: ops.DeltaRule, state: Array, get: Callable[[Rows | Constant], Array]) -> Array:
    decay, beta = get(op.decay), get(op.beta)
    if op.gates:
        decay = get(op.gates.scale) * FUNCTIONS["softplus"](decay + get(op.gates.bias))
        beta = _sigmoid(beta)
    sharing = op.heads * op.key_size // op.k.width
    q, k = (
        normalize(get(rows), norm).reshape(-1, op.key_size).repeat(sharing, axis=0)
        for rows, norm in ((op.q, op.q_norm), (op.k, op.k_norm))
    )
    matrices, v = state.reshape(op.heads, op.key_size, -1), get(op.v).reshape(op.heads, -1)
    matrices *= np.exp(decay)[:, None, None]
    change = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, matrices))
    matrices += np.einsum("hk,hv->hkv", k, change)
    y = normalize(op.scale * np.einsum("hk,hkv->hv", q, matrices).ravel(), op.out_norm)
    return y * FUNCTIONS["silu"](get(op.out_gate)) if op.out_gate else y
