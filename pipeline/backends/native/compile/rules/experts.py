"""Mixtures of experts, and the pieces of a router that is spelled out."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Constant, Rows, Weight, require
from greenroom.kernels.rounding import round_up
from greenroom.kernels.weights.blocks import BLOCK
from greenroom.kernels.weights.quantize import rounded
from greenroom.pipeline.backends.native.compile.rules.node import (
    Input,
    Node,
    expect,
    fixed_inputs,
    vector,
)
from greenroom.pipeline.backends.native.compile.rules.norms import reduced_input
from greenroom.pipeline.backends.native.compile.rules.scaled import as_weight
from greenroom.pipeline.backends.native.compile.values import PerToken, Scaled
from greenroom.pipeline.backends.native.compile.weights.nbits import read_mxfp4, read_nbits

_ACTIVATIONS = {"swiglu": "silu", "silu": "silu", "geglu": "gelu_tanh"}
_BY_TURNS = slice(0, None, 2), slice(1, None, 2)


class _Stack(NamedTuple):
    """One product of every expert."""

    weights: Sequence[Weight]
    bias: Array  # [experts, columns]

    @staticmethod
    def of(weights: Sequence[Weight], bias: Input) -> "_Stack":
        shape = len(weights), weights[0].shape[1]
        array = expect(bias, Constant, "a bias").array if bias else np.broadcast_to(0, shape)
        require(array.shape == shape, "a bias does not fit its experts")
        return _Stack(weights, array)

    def columns(self, chosen: slice) -> "_Stack":
        return _Stack([_columns(weight, chosen) for weight in self.weights], self.bias[:, chosen])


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
    x, y, gate = (vector(value, "each input") for value in fixed_inputs(inputs, 3, "the gate"))
    return [x.holding(node.emit(plan.Mix(y.rows, gate.rows, Rows.new(y.rows.width), x.rows)))]


def mixture(node: Node, *inputs: Input) -> list[Input]:
    x, router, *parts = fixed_inputs(inputs, 8, "fc3_experts_bias")

    def read(number: int) -> _Stack:
        return _float_stack(*parts[2 * number : 2 * number + 2])

    return [_route(node, x, router, read(0), read(1), read(2) if parts[4] else None)]


def gelu_mixture(node: Node, *inputs: Input) -> list[Input]:
    """The converter's own operator, which is told each token's experts and their shares."""
    *per_token, ups, downs = fixed_inputs(inputs, 5, "downs")
    x, choices, shares = (vector(value, "each of x, choices and shares") for value in per_token)
    gate, up = map(_float_stack(ups).columns, _BY_TURNS)
    stacks = gate, _float_stack(downs), up
    return [_mix(node, x, choices.rows, shares.rows, *stacks, activation="gelu_tanh")]


def _float_stack(matrices: Input, bias: Input = None) -> _Stack:
    if isinstance(matrices, Scaled):
        experts = [as_weight(tuple(own), matrices.block) for own in _by_expert(*matrices.parts)]
        return _Stack.of(experts, bias)
    stack = expect(matrices, Constant, "the experts")
    require(len(stack.shape) == 3, "the experts are not matrices")
    weights = [Constant(_part(stack.name, n), lines.T) for n, lines in enumerate(stack.array)]
    return _Stack.of(weights, bias)


def quantized_mixture(node: Node, *inputs: Input) -> list[Input]:
    x, router, *parts = fixed_inputs(inputs, 17, "fc2_global_scale")
    zeros, router_weights, factors = parts[9:12], parts[12], [*parts[13:], None]
    require(not router_weights, "router_weights is not supported")
    is_fp4 = node.settings(quant_type=["int", "fp4"])["quant_type"] == "fp4"
    # ONNX Runtime's CPU kernel renormalises whatever this says, so 0 has no single meaning.
    require(node.attributes.get("normalize_routing_weights"), "its routing is not renormalised")

    def read(number: int) -> _Stack:
        codes, scales, bias = parts[3 * number : 3 * number + 3]
        if is_fp4:
            is_by_line = node.attributes.get("weights_prepacked") == 1
            require(
                is_by_line and not zeros[number], "MXFP4 needs weights_prepacked=1, and no zeros"
            )
            experts = _by_expert(codes, scales, factors[number])
            return _Stack.of([read_mxfp4(*own) for own in experts], bias)
        experts = _by_expert(codes, scales, *filter(None, [zeros[number]]))
        sizes = _integer_sizes(node, number, experts[0], vector(x, "the input").rows.width)
        return _Stack.of([read_nbits(*own, **sizes) for own in experts], bias)

    return [_route(node, x, router, read(0), read(1), read(2) if parts[6] else None)]


def _by_expert(*inputs: Input) -> list[list[Constant]]:
    stacks = [expect(value, Constant, "the experts") for value in inputs]
    count = stacks[0].shape[0]
    return [[Constant(_part(s.name, n), s.array[n]) for s in stacks] for n in range(count)]


def _integer_sizes(node: Node, number: int, expert: list[Constant], width: int) -> dict[str, Any]:
    node.settings(weights_prepacked=[-1, 0])
    bits = node.attributes.get("expert_weight_bits", 4)
    bits = node.attributes.get(f"fc{number + 1}_expert_weight_bits", bits)
    lines, line_bytes = expert[0].shape
    depth = line_bytes * 8 // bits
    is_transposed = number == 0 and lines == width != depth
    require(not is_transposed, "its experts are prepacked; export with qmoe_weights_prepacked=0")
    block_size = node.attributes.get("block_size")
    require(block_size or len(expert) == 2, "zero points are supported only for blocks")
    block_size = block_size or round_up(depth, BLOCK)
    return {"bits": bits, "block_size": block_size, "lines": lines, "depth": depth}


def _part(name: str | None, which: object) -> str | None:
    return name and f"{name}[{which}]"


def _columns(weight: Weight, chosen: slice) -> Weight:
    name = _part(weight.name, chosen)
    if isinstance(weight, Constant):
        return Constant(name, weight.array[:, chosen])
    lines = len(range(weight.lines)[chosen])
    if exact := weight.exact:
        return rounded(name, (weight.depth, lines), lambda: exact()[:, chosen])
    return replace(weight, name=name, lines=lines, load=lambda: weight.load().lines(chosen))


def _route(
    node: Node, x: Input, router: Input, first: _Stack, second: _Stack, third: _Stack | None
) -> PerToken:
    x, logits = vector(x, "the input"), vector(router, "router_probs").rows
    kind = node.attributes.get("activation_type", "relu")
    require(kind in _ACTIVATIONS, f"activation_type={kind} is not supported")
    settings = node.settings(
        swiglu_fusion=[0, 1, 2], normalize_routing_weights=[0, 1], use_sparse_mixer=[0]
    )
    if kind != "silu" and not third:
        require(settings["swiglu_fusion"], "its experts have a gate but no fc3")
        half = first.bias.shape[1] // 2
        parts = _BY_TURNS if settings["swiglu_fusion"] == 1 else (slice(half), slice(half, None))
        first, third = map(first.columns, parts)
    counts = {len(stack.weights) for stack in (first, second, third) if stack}
    require(counts == {logits.width}, "the router does not fit the experts")

    count = operator.index(node.attributes.get("k", 1))
    if settings["normalize_routing_weights"]:
        best, choices = _top_k(node, logits, count)
        shares = _softmax(node, best)
    else:
        shares, choices = _top_k(node, _softmax(node, logits), count)
    ending = {"activation": _ACTIVATIONS[kind], "swiglu": _swiglu(node)}
    return _mix(node, x, choices, shares, first, second, third, **ending)


def _mix(
    node: Node,
    x: PerToken,
    choices: Rows,
    shares: Rows,
    first: _Stack,
    second: _Stack,
    third: _Stack | None,
    **activation: Any,
) -> PerToken:
    count = choices.width
    require(first.weights[0].shape[0] == x.rows.width, "shapes do not match")

    def multiply(rows: Rows, *stacks: _Stack, **ending: Any) -> Rows:
        weights = tuple(zip(*(stack.weights for stack in stacks), strict=True))
        biases = np.hstack([stack.bias.astype(np.float32) for stack in stacks])
        bias = Constant(None, biases) if biases.any() else None
        out = Rows.new(count * stacks[0].bias.shape[1])
        return node.emit(plan.Experts(rows, choices, weights, out, bias=bias, **ending))

    hidden = multiply(x.rows, *filter(None, (first, third)), gated=bool(third), **activation)
    require(first.bias.shape[1] == second.weights[0].shape[0], "shapes do not match")
    results = multiply(hidden, second)
    return x.holding(node.emit(plan.Mix(results, shares, Rows.new(results.width // count))))


def _swiglu(node: Node) -> plan.Swiglu | None:
    plain = {"activation_alpha": 1, "activation_beta": 0, "swiglu_limit": math.inf}
    swiglu = plan.Swiglu(*(node.attributes.get(*setting) for setting in plain.items()))
    if swiglu == plan.Swiglu():
        return None
    require(
        node.attributes["activation_type"] == "swiglu", "only SwiGLU has alpha, beta or a limit"
    )
    node.settings(swiglu_limit_after_activation=[0])
    return swiglu
