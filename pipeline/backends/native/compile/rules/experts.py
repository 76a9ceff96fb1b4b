"""Mixtures of experts, and the pieces of a router that is spelled out."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.blocks import BLOCK
from greenroom.kernels.plan import Constant, Rows, Weight, require
from greenroom.pipeline.backends.native.compile.nbits import read_nbits
from greenroom.pipeline.backends.native.compile.rules.node import (
    Input,
    Node,
    expect,
    padded,
    vector,
)
from greenroom.pipeline.backends.native.compile.rules.norms import reduced_input
from greenroom.pipeline.backends.native.compile.values import PerToken

Stack = Sequence[Weight]  # one matrix for each expert

_ACTIVATIONS = {"swiglu": "silu", "silu": "silu", "geglu": "gelu_tanh"}


def top_k(node: Node, x: Input, k: Input) -> list[Input]:
    x, count = vector(x, "the input"), expect(k, Constant, "k").array.item()
    node.settings(largest=[1], sorted=[1])
    require(node.is_last_axis(x), "it is not over the last axis")
    values, indices = _top_k(node, x.rows, count)
    return [x.holding(values), replace(x.holding(indices), dtype=np.dtype(np.int64))]


def _top_k(node: Node, rows: Rows, count: int) -> tuple[Rows, Rows]:
    both = node.emit(plan.TopK(rows, Rows.new(2 * count)))
    return both.columns(0, count), both.columns(count, count)


def softmax(node: Node, x: Input) -> list[Input]:
    x = vector(x, "the input")
    require(node.is_last_axis(x), "it is not over the last axis")
    return [x.holding(_softmax(node, x.rows))]


def _softmax(node: Node, rows: Rows) -> Rows:
    return node.emit(plan.Softmax(rows, Rows.new(rows.width)))


def reduce_sum(node: Node, x: Input, axes: Input = None) -> list[Input]:
    x = vector(reduced_input(node, x, axes), "the input")
    ones = Constant(None, np.ones(x.rows.width, np.float32))
    return [x.holding(node.emit(plan.Mix(x.rows, ones, Rows.new(1))))]


def gated_add(node: Node, *inputs: Input) -> list[Input]:
    x, y, gate = (vector(value, "each input") for value in padded(inputs, 3, "the gate"))
    return [x.holding(node.emit(plan.Mix(y.rows, gate.rows, Rows.new(y.rows.width), x.rows)))]


def mixture(node: Node, *inputs: Input) -> list[Input]:
    x, router, first, bias1, second, bias2, third, bias3 = padded(inputs, 8, "fc3_experts_bias")
    _require_no_biases(bias1, bias2, bias3)

    def read(stack: Input) -> Stack:
        stack = expect(stack, Constant, "the experts")
        require(len(stack.shape) == 3, "the experts are not matrices")
        return [Constant(_part(stack.name, n), lines.T) for n, lines in enumerate(stack.array)]

    return [_route(node, x, router, read(first), read(second), read(third) if third else None)]


def quantized_mixture(node: Node, *inputs: Input) -> list[Input]:
    x, router, *parts = padded(inputs, 14, "fc3_zero_points")
    _require_no_biases(*parts[2:9:3])
    node.settings(quant_type=["int"], weights_prepacked=[-1, 0])
    # ONNX Runtime's CPU kernel renormalises whatever this says, so 0 has no single meaning.
    require(node.attributes.get("normalize_routing_weights"), "its routing is not renormalised")

    def read(number: int) -> Stack:
        given = (*parts[3 * number : 3 * number + 2], *filter(None, [parts[9 + number]]))
        stacks = [expect(part, Constant, "the experts") for part in given]
        bits = node.attributes.get("expert_weight_bits", 4)
        bits = node.attributes.get(f"fc{number + 1}_expert_weight_bits", bits)
        count, lines, line_bytes = stacks[0].shape
        depth = line_bytes * 8 // bits
        is_transposed = number == 0 and lines == vector(x, "the input").rows.width != depth
        require(
            not is_transposed, "its experts are prepacked; export with qmoe_weights_prepacked=0"
        )
        block_size = node.attributes.get("block_size") or -(-depth // BLOCK) * BLOCK
        sizes = {"bits": bits, "block_size": block_size, "lines": lines, "depth": depth}
        has_blocks = bool(node.attributes.get("block_size"))
        require(has_blocks or len(stacks) == 2, "zero points are supported only for blocks")
        experts = ([Constant(_part(s.name, n), s.array[n]) for s in stacks] for n in range(count))
        return [read_nbits(*expert, **sizes) for expert in experts]

    return [_route(node, x, router, read(0), read(1), read(2) if parts[6] else None)]


def _require_no_biases(*biases: Input) -> None:
    arrays = (expect(bias, Constant, "a bias").array for bias in biases if bias)
    require(not any(array.any() for array in arrays), "experts with biases are not supported")


def _part(name: str | None, which: object) -> str | None:
    return name and f"{name}[{which}]"


def _columns(weight: Weight, chosen: slice) -> Weight:
    name = _part(weight.name, chosen)
    if isinstance(weight, Constant):
        return Constant(name, weight.array[:, chosen])
    lines = len(range(weight.lines)[chosen])
    return replace(weight, name=name, lines=lines, load=lambda: weight.load().lines(chosen))


def _route(
    node: Node, x: Input, router: Input, first: Stack, second: Stack, third: Stack | None
) -> PerToken:
    x, logits = vector(x, "the input"), vector(router, "router_probs").rows
    kind = node.attributes.get("activation_type", "relu")
    require(kind in _ACTIVATIONS, f"activation_type={kind} is not supported")
    settings = node.settings(
        swiglu_fusion=[0, 1, 2],
        normalize_routing_weights=[0, 1],
        use_sparse_mixer=[0],
        activation_alpha=[1],
        activation_beta=[0],
        swiglu_limit=[math.inf],
    )
    if kind != "silu" and not third:
        require(settings["swiglu_fusion"], "its experts have a gate but no fc3")
        half = first[0].shape[1] // 2
        interleaved = slice(0, None, 2), slice(1, None, 2)
        parts = interleaved if settings["swiglu_fusion"] == 1 else (slice(half), slice(half, None))
        first, third = ([_columns(weight, part) for weight in first] for part in parts)
    require(len(first) == len(second) == logits.width, "the router does not fit the experts")

    count = operator.index(node.attributes.get("k", 1))
    if settings["normalize_routing_weights"]:
        best, choices = _top_k(node, logits, count)
        shares = _softmax(node, best)
    else:
        shares, choices = _top_k(node, _softmax(node, logits), count)

    inner, width = second[0].shape
    up = tuple(zip(first, third, strict=True) if third else zip(first))
    hidden, results = Rows.new(count * inner), Rows.new(count * width)
    require(first[0].shape[0] == x.rows.width, "shapes do not match")
    node.emit(plan.Experts(x.rows, choices, up, hidden, bool(third), _ACTIVATIONS[kind]))
    node.emit(plan.Experts(hidden, choices, tuple(zip(second)), results))
    return x.holding(node.emit(plan.Mix(results, shares, Rows.new(width))))
