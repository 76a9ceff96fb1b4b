"""How each ONNX operator on per-token tensors becomes operations of a plan.

A rule takes the node and its inputs (None where one is omitted), emits operations, and returns
the node's outputs. It refuses what it cannot express with `require`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Norm, Op, Rows, require
from greenroom.pipeline.backends.native.folding import axes_of
from greenroom.pipeline.backends.native.nbits import read_nbits
from greenroom.pipeline.backends.native.values import (
    MAX_EXACT_INTEGER,
    FromMask,
    Past,
    PerToken,
    Value,
    is_float,
)
from greenroom.pipeline.package.graph import window_of

V = TypeVar("V")
Input = Value | None


@dataclass(frozen=True)
class Node:
    attributes: dict[str, Any]
    outputs: Sequence[str]
    emit: Callable[[Op], None]
    positions: PerToken | None  # the graph's input of positions, if it has one


def expect(value: Input, kind: type[V], role: str) -> V:
    wanted = {Constant: "a constant", PerToken: "computed for each token", Past: "a KV input"}
    if not isinstance(value, kind):
        raise plan.PlanError(f"{role} must be {wanted.get(kind, 'computed from the mask')}")
    return value


def _matmul(node: Node, x: Input, weight: Input) -> list[Input]:
    x, weight = expect(x, PerToken, "the left side"), expect(weight, Constant, "the right side")
    require(len(x.dims) == x.fold == 1 and weight.array.ndim == 2, "it is not rows by a matrix")
    out = PerToken.new(weight.array.shape[1:], x.dtype)
    node.emit(plan.Linear(x.rows, (weight,), out.rows))
    return [out]


def _matmul_nbits(node: Node, x: Input, *inputs: Input) -> list[Input]:
    x, attributes = expect(x, PerToken, "the left side"), node.attributes
    codes, scales, zeros, groups, bias = (*inputs, None, None, None)[:5]
    require(len(x.dims) == x.fold == 1, "it is not rows by a matrix")
    require(not groups and not attributes.get("weight_prepacked"), "its weights are reordered")
    weight = read_nbits(
        expect(codes, Constant, "the weight"),
        expect(scales, Constant, "the scales"),
        expect(zeros, Constant, "the zero points") if zeros else None,
        bits=attributes.get("bits", 4),
        block_size=attributes["block_size"],
        lines=attributes["N"],
        depth=attributes["K"],
    )
    out = PerToken.new((weight.lines,), x.dtype)
    node.emit(plan.Linear(x.rows, (weight,), out.rows))
    return _elementwise("add", node, out, bias) if bias else [out]


def _elementwise(function: str, node: Node, *inputs: Input) -> list[Input]:
    varying = [x for x in inputs if isinstance(x, PerToken)]
    constants = [expect(x, Constant, "an operand") for x in inputs if not isinstance(x, PerToken)]
    rank, fold = varying[0].rank, varying[0].fold
    require(all((x.rank, x.fold) == (rank, fold) for x in varying), "the operands' axes differ")
    shapes = [(1,) * (rank - c.array.ndim) + c.array.shape for c in constants]
    require(all(len(s) == rank and s[:2] == (1, 1) for s in shapes), "a constant spans tokens")
    dims = np.broadcast_shapes(*(x.dims for x in varying), *(shape[2:] for shape in shapes))

    last = inputs[-1]
    dtype = last.dtype if isinstance(last, PerToken) else constants[-1].array.dtype
    require(is_float(dtype) or function not in ("mul", "div"), "it is not exact on integers")
    integers = [c.array for c in constants if not is_float(c.array.dtype)]
    is_exact = all(np.abs(a.astype(float)).max(initial=0) <= MAX_EXACT_INTEGER for a in integers)
    require(is_exact, "an integer is too large for float32 to hold")
    out = PerToken.new(dims, np.dtype(bool) if function == "equal" else dtype, fold)
    require(fold == 1 or all(x.dims == dims for x in varying), "it broadcasts within a head")
    args = tuple(x.rows if isinstance(x, PerToken) else expect(x, Constant, "it") for x in inputs)
    node.emit(plan.Map(function, args, out.rows))
    return [out]


def _cast(node: Node, x: Input) -> list[Input]:
    x = expect(x, PerToken, "the input")
    dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"])
    keeps_integers = dtype.kind == "i" and dtype.itemsize >= 4 and not is_float(x.dtype)
    # Rows stay float32, so a cast to 16 bits only forgoes a rounding.
    is_harmless = dtype in (*plan.WEIGHT_DTYPES, np.float64, x.dtype) or keeps_integers
    require(is_harmless, "it would change the values")
    return [replace(x, dtype=dtype)]


def _unsqueeze(node: Node, x: Input, axes: Input = None) -> list[Input]:
    x = expect(x, PerToken, "the input")
    added = axes_of(node.attributes, expect(axes, Constant, "axes").array if axes else None) or ()
    places = [axis % (x.rank + len(added)) - 2 for axis in added]
    require(all(place >= 0 for place in places), "it moves the token axis")
    return [replace(x, dims=np.expand_dims(np.empty(x.dims, bool), places).shape)]


def _reshape(node: Node, x: Input, shape: Input) -> list[Input]:
    x = expect(x, PerToken, "the input")
    batch, tokens, *dims = expect(shape, Constant, "the shape").array.tolist()
    require(batch == 0 and tokens in (0, -1) and all(dims), "it mixes tokens")
    if tokens == 0:
        return [replace(x, dims=np.empty(x.dims, bool).reshape(dims).shape)]
    fold, rest = divmod(x.rows.width, math.prod(dims))
    require(min(dims, default=1) > 0 and not rest, "it mixes tokens")
    return [replace(x, dims=tuple(dims), fold=fold)]


def _split(node: Node, x: Input, split: Input = None) -> list[Input]:
    x, parts = expect(x, PerToken, "the input"), len(node.outputs)
    require(
        len(x.dims) == x.fold == 1 and node.attributes.get("axis") in (-1, 2), "it is not columns"
    )
    sizes = node.attributes.get("split", [x.rows.width // parts] * parts)
    sizes = expect(split, Constant, "the sizes").array.tolist() if split else sizes
    require(sum(sizes) == x.rows.width, "the parts do not add up")
    views = [x.rows.columns(sum(sizes[:i]), size) for i, size in enumerate(sizes)]
    return [PerToken(rows, (rows.width,), x.dtype) for rows in views]


def _gather(node: Node, table: Input, index: Input) -> list[Input]:
    table, index = expect(table, Constant, "the table"), expect(index, PerToken, "the index")
    require(node.attributes.get("axis", 0) == 0 and table.array.ndim == 2, "it does not pick rows")
    out = PerToken.new(index.dims + table.array.shape[1:], table.array.dtype)
    node.emit(plan.Gather(table, index.rows, out.rows))
    return [out]


def _gather_quantized(
    node: Node, codes: Input, index: Input, scales: Input, zeros: Input = None
) -> list[Input]:
    codes, scales = expect(codes, Constant, "the table"), expect(scales, Constant, "the scales")
    index, attributes = expect(index, PerToken, "the index"), node.attributes
    axes = attributes.get("gather_axis", 0) % 2, attributes.get("quantize_axis", 1) % 2
    require(codes.array.ndim == 2 and axes == (0, 1), "it does not pick quantised rows")
    bits, (entries, line_bytes) = attributes.get("bits", 4), codes.shape
    table = read_nbits(
        codes,
        scales,
        expect(zeros, Constant, "the zero points") if zeros else None,
        bits=bits,
        block_size=attributes.get("block_size", 128),
        lines=entries,
        depth=line_bytes * 8 // bits,
    )
    out = PerToken.new((*index.dims, table.depth), scales.array.dtype)
    node.emit(plan.Gather(table, index.rows, out.rows))
    return [out]


def _cumsum(node: Node, x: Input, axis: Input) -> list[Input]:
    x = expect(x, PerToken, "the input")
    require(not any(node.attributes.values()), "it is exclusive or reversed")
    require(expect(axis, Constant, "the axis").array.item() % x.rank == 1, "it is not over tokens")
    out = PerToken.new(x.dims, x.dtype)
    node.emit(plan.CumSum(x.rows, out.rows))
    return [out]


def _rms_norm(node: Node, x: Input, weight: Input) -> list[Input]:
    x, weight = expect(x, PerToken, "the input"), expect(weight, Constant, "the weight")
    is_last_axis = node.attributes.get("axis", -1) % x.rank == x.rank - 1
    require(is_last_axis and x.dims[-1:] == weight.array.shape, "it is not over the last axis")
    out = PerToken.new(x.dims, x.dtype, x.fold)
    node.emit(plan.Normalize(x.rows, Norm(weight, node.attributes.get("epsilon", 1e-5)), out.rows))
    return [out]


def _skip_rms_norm(
    node: Node, x: Input, skip: Input, weight: Input, bias: Input = None
) -> list[Input]:
    [total] = _elementwise("add", node, x, skip)
    if bias:
        [total] = _elementwise("add", node, total, bias)
    norm = replace(node, attributes={"epsilon": node.attributes.get("epsilon", 1e-12)})
    return [*_rms_norm(norm, total, weight), None, None, total]


# Attributes that change GroupQueryAttention's result, with the values that we lower.
_LOWERED_ATTENTION = {
    "softcap": [0],
    "smooth_softmax": [-1, 0],
    "sliding_window_cache": [0],
    "causal": [1],
    "do_rotary": [0, 1],
    "rotary_interleaved": [0, 1],
}


def _group_query_attention(node: Node, *inputs: Input) -> list[Input]:
    query, key, value, *past, last, total, cos, sin, positions = (*inputs, *[None] * 10)[:10]
    attributes = node.attributes
    require(not any(inputs[10:]), "inputs past position_ids are not supported")
    for name, lowered in _LOWERED_ATTENTION.items():
        setting = attributes.get(name, lowered[0])
        require(setting in lowered, f"{name}={setting} is not supported")
    window = attributes.get("local_window_size", -1)
    require(window == -1 or 0 < window < 2**31, f"local_window_size={window} is not supported")
    presents = [expect(half, Past, "the past").present for half in past]
    require(presents == list(node.outputs[1:3]), "its KV ports are not the manifest's pairs")
    require(expect(last, FromMask, "seqlens_k").is_length_plus(-1), "seqlens_k is not the length")
    require(expect(total, FromMask, "the total").is_length_plus(0), "the total is not the length")
    if positions:
        given = expect(positions, PerToken, "position_ids").rows
        require(node.positions and given == node.positions.rows, "it has positions of its own")

    heads, kv_heads = (operator.index(attributes[name]) for name in ("num_heads", "kv_num_heads"))
    q, k, v = _separate_qkv(query, key, value, heads, kv_heads)
    cache = plan.Cache(kv_heads, k.width // kv_heads)
    require(q.width == heads * cache.head_size, "Q does not fit its heads")
    rotary = None
    if attributes.get("do_rotary"):
        tables = expect(cos, Constant, "cos"), expect(sin, Constant, "sin")
        rotary = plan.Rotary(*tables, bool(attributes.get("rotary_interleaved")))

    rotated, out = Rows.new(q.width), PerToken.new((q.width,), np.dtype(np.float32))
    scale = attributes.get("scale") or cache.head_size**-0.5
    node.emit(plan.AppendKV(q, k, v, cache, rotated, rotary))
    node.emit(plan.Attend(rotated, cache, scale, out.rows, window_of(attributes)))
    return [out]


def _separate_qkv(query: Input, key: Input, value: Input, heads: int, kv_heads: int) -> list[Rows]:
    q = expect(query, PerToken, "Q").rows
    if key or value:
        return [q, expect(key, PerToken, "K").rows, expect(value, PerToken, "V").rows]
    size, rest = divmod(q.width, heads + 2 * kv_heads)
    require(not rest, "the packed QKV does not fit its heads")
    spans = [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
    return [q.columns(first * size, count * size) for first, count in spans]


_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Sigmoid", "Equal", "Where")

RULES: dict[str, Callable[..., list[Input]]] = {
    "Identity": lambda _, x: [x],
    "Cast": _cast,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Split": _split,
    "Gather": _gather,
    "CumSum": _cumsum,
    "MatMul": _matmul,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "com.microsoft.GatherBlockQuantized": _gather_quantized,
    "RMSNormalization": _rms_norm,
    "SimplifiedLayerNormalization": _rms_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    **{name: partial(_elementwise, name.lower()) for name in _ELEMENTWISE},
}
