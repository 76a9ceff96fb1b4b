"""The NumPy target: each operation at its plainest. The other targets are judged against it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from greenroom.kernels import plan as ops
from greenroom.kernels.arrays import Array
from greenroom.kernels.blocks import Quantized
from greenroom.kernels.draw import Draw, draw
from greenroom.kernels.executor import (
    PADDING,
    Capacity,
    Executor,
    Launch,
    Replay,
    as_words,
    footprint,
    record_dtype,
)
from greenroom.kernels.plan import PAGE_TOKENS, Constant, Norm, Op, Ops, Plan, Rotary, Rows


def _floats(constant: ops.Weight) -> Array:
    if isinstance(constant, Quantized):
        return constant.matrix()
    return constant.array.astype(np.float32, copy=False)


def _entry(table: ops.Weight, index: int) -> Any:
    if isinstance(table, Quantized):
        return table.load().lines([index]).widen()[0, : table.depth]
    return table.array[index]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_erfc = np.vectorize(math.erfc, otypes=[np.float32])

_FUNCTIONS: dict[str, Callable[..., Array]] = {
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
}


def _normalize(x: Array, norm: Norm | None) -> Array:
    if norm is None:
        return x
    groups = x.reshape(-1, norm.size)
    if norm.centered:
        groups = groups - groups.mean(axis=1, keepdims=True)
    scale = 1 / np.sqrt(np.mean(groups**2, axis=1, keepdims=True) + norm.epsilon)
    result: Array = groups * scale * _floats(norm.weight) + (_floats(norm.bias) if norm.bias else 0)
    return result.reshape(x.shape)


def _rotate(heads: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    pairs = np.arange(len(cos))
    first = 2 * pairs if interleaved else pairs
    second = first + (1 if interleaved else len(cos))
    rotated = heads.copy()
    rotated[:, first] = heads[:, first] * cos - heads[:, second] * sin
    rotated[:, second] = heads[:, second] * cos + heads[:, first] * sin
    return rotated


def _rotate_at(heads: Array, rotary: Rotary | None, position: int) -> Array:
    if rotary is None:
        return heads
    cos, sin = (table.array[position].astype(np.float32) for table in (rotary.cos, rotary.sin))
    return _rotate(heads, cos, sin, interleaved=rotary.interleaved)


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    result: Array = weights / weights.sum(axis=-1, keepdims=True)
    return result


def _top_k(x: Array, count: int) -> Array:
    x = np.where(np.isnan(x), -np.inf, x)
    columns = np.argsort(-x, kind="stable")[:count]
    return np.concatenate([x[columns], columns])


def _product(op: ops.Linear, x: Array) -> Array:
    products = [x @ _floats(weight) for weight in op.weights]
    y: Array = products[0] if op.gated else np.hstack(products)
    if op.bias:
        y += _floats(op.bias)
    if op.activation:
        y = _FUNCTIONS[op.activation](y)
    if op.gated:
        y *= products[1]
    return y


def _experts(op: ops.Experts, x: Array, choices: Array) -> Array:
    inputs = np.broadcast_to(x.reshape(-1, op.depth), (len(choices), op.depth))
    chosen = [op.products[int(n) if 0 <= n < len(op.products) else 0] for n in choices]
    return np.concatenate(list(map(_product, chosen, inputs)))


def _convolve(op: ops.Convolve, state: Array, x: Array) -> Array:
    window = np.vstack([state.reshape(-1, len(x)), x])
    state[:] = window[1:].ravel()
    y: Array = (window * _floats(op.weight)).sum(axis=0) + (_floats(op.bias) if op.bias else 0)
    return _FUNCTIONS["silu"](y) if op.silu else y


def _delta_rule(op: ops.DeltaRule, state: Array, get: Callable[[Rows | Constant], Array]) -> Array:
    decay, beta = get(op.decay), get(op.beta)
    if op.gates:
        decay = get(op.gates.scale) * _FUNCTIONS["softplus"](decay + get(op.gates.bias))
        beta = _sigmoid(beta)
    sharing = op.heads * op.key_size // op.k.width
    q, k = (
        _normalize(get(rows), norm).reshape(-1, op.key_size).repeat(sharing, axis=0)
        for rows, norm in ((op.q, op.q_norm), (op.k, op.k_norm))
    )
    matrices, v = state.reshape(op.heads, op.key_size, -1), get(op.v).reshape(op.heads, -1)
    matrices *= np.exp(decay)[:, None, None]
    change = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, matrices))
    matrices += np.einsum("hk,hv->hkv", k, change)
    y = _normalize(op.scale * np.einsum("hk,hkv->hv", q, matrices).ravel(), op.out_norm)
    return y * _FUNCTIONS["silu"](get(op.out_gate)) if op.out_gate else y


class ReferenceTarget:
    device = "cpu"
    description = "NumPy reference"

    def page_bytes(self, plan: Plan) -> int:
        return sum(2 * PAGE_TOKENS * cache.width * 4 for cache in plan.paged_caches)

    def footprint(self, plan: Plan, capacity: Capacity) -> int:
        return footprint(plan, capacity)

    def load(self, plan: Plan, capacity: Capacity) -> Executor:
        return ReferenceExecutor(plan, capacity)


class ReferenceExecutor(Executor):
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        records = np.zeros(capacity.rows, record_dtype(plan, capacity))
        super().__init__(plan, capacity, records, as_words(records))
        self.pools = {
            c: np.zeros((2, capacity.pages_of(c) * PAGE_TOKENS, c.heads, c.head_size), np.float32)
            for c in plan.caches
        }
        self.states = {
            op: np.zeros((capacity.slots, op.state_size), np.float32) for op in plan.recurrent
        }

    def capture(self, ops: Ops, rows: int) -> Replay:
        return partial(self.run, ops, rows)

    def _zeros(self, shape: tuple[int, int]) -> Array:
        return np.zeros(shape, np.float32)

    def _bind(self, op: Op) -> Launch:
        def launch(rows: int) -> None:
            out = self.view(op.out)
            if isinstance(op, ops.Linear):  # all rows at once, to widen the weights once
                out[:rows] = self._linear(op, rows)
                return
            for row in np.flatnonzero(self.records["position"][:rows] != PADDING):
                out[row] = self._compute(op, int(row))

        return launch

    def _linear(self, op: ops.Linear, rows: int) -> Array:
        y = _product(op, _normalize(self.view(op.x)[:rows], op.norm))
        if op.residual:
            y += self.view(op.residual)[:rows]
        return y

    def _compute(self, op: Op, row: int) -> Any:
        def get(operand: Rows | Constant) -> Any:
            if isinstance(operand, Constant):
                return _floats(operand).ravel()
            return self.view(operand)[row]

        record = self.records[row]
        match op:
            case ops.Normalize():
                return _normalize(get(op.x), op.norm)
            case ops.Map():
                return _FUNCTIONS[op.function](*map(get, op.args))
            case ops.Gather():
                index, entries = get(op.index)[0], op.shape[0]
                return _entry(op.table, int(index)) if -entries <= index < entries else np.nan
            case ops.Select():
                return get(op.x)[list(op.columns)]
            case ops.Rotate():
                heads = _normalize(get(op.x), op.norm).reshape(-1, op.head_size)
                return _rotate(heads, get(op.cos), get(op.sin), interleaved=op.interleaved).ravel()
            case ops.TopK():
                return _top_k(get(op.x), op.out.width // 2)
            case ops.Softmax():
                return _softmax(get(op.x))
            case ops.Experts():
                return _experts(op, get(op.x), get(op.choices))
            case ops.Mix():
                mixed = get(op.weights) @ get(op.parts).reshape(-1, op.out.width)
                return mixed + (get(op.residual) if op.residual else 0)
            case ops.Convolve():
                return _convolve(op, self._state(op, row), get(op.x))
            case ops.DeltaRule():
                return _delta_rule(op, self._state(op, row), get)
            case ops.CumSum():
                return self.view(op.x)[record["owner"] : row + 1].sum()
            case ops.AppendKV():
                return self._append(op, row, get(op.q), get(op.k), get(op.v))
            case ops.Attend():
                return self._attend(op, row, get(op.q))
            case ops.Sample():
                logits = get(op.logits).copy()
                logits[list(op.banned)] = -np.inf
                return draw(logits, Draw(float(record["temperature"]), int(record["key"])))
        raise NotImplementedError(op)

    def _state(self, op: ops.Recurrent, row: int) -> Array:
        state: Array = self.states[op][self.records["slot"][row]]
        if self.records["position"][row] == 0:
            state[:] = 0
        return state

    def _places(self, cache: ops.Cache, row: int, positions: Any) -> Any:
        if cache.length:
            return self.records["slot"][row] * cache.length + positions
        pages = self.records["pages"][self.records["owner"][row]]
        return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def _append(self, op: ops.AppendKV, row: int, q: Array, k: Array, v: Array) -> Array:
        position = int(self.records["position"][row])
        q, k, v = (x.reshape(-1, op.cache.head_size) for x in (q, k, v))
        k = _rotate_at(_normalize(k, op.k_norm), op.rotary, position)
        self.pools[op.cache][:, self._places(op.cache, row, position)] = k, v
        return _rotate_at(_normalize(q, op.q_norm), op.rotary, position).ravel()

    def _attend(self, op: ops.Attend, row: int, q: Array) -> Array:
        seen = np.arange(op.cache.length or self.records["position"][row] + 1)
        if op.window:
            seen = seen[(seen < op.sinks) | (seen > seen[-1] - op.window)]
        keys, values = self.pools[op.cache][:, self._places(op.cache, row, seen)]
        queries = q.reshape(op.cache.heads, op.group, -1)
        scores = np.einsum("hgd,thd->hgt", queries, keys) * op.scale
        if op.softcap:
            scores = op.softcap * np.tanh(scores / op.softcap)
        result: Array = np.einsum("hgt,thd->hgd", _softmax(scores), values).ravel()
        return result
