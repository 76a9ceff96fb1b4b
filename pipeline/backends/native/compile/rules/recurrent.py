"""Gated linear attention and its convolution, whose state takes the place of KV."""

import math
import operator
from dataclasses import replace

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Rows, require
from greenroom.pipeline.backends.native.compile.rules.arithmetic import apply
from greenroom.pipeline.backends.native.compile.rules.node import (
    Input,
    Node,
    expect,
    fixed_inputs,
    vector,
)
from greenroom.pipeline.backends.native.compile.values import PerToken


def convolution(node: Node, *inputs: Input) -> list[Input]:
    x, weight, bias, past = fixed_inputs(inputs, 4, "past_state")
    x = expect(x, PerToken, "the input")
    settings = node.settings(
        activation=["none", "silu", "swish"],
        channels_last=[0, 1],
        ndim=[1],
        dilation=[1],
        state_window=[0],
        state_length=[0],
        input_channel_offset=[0],
    )
    convolve = _depthwise(x, weight, bias, channels_last=settings["channels_last"])
    convolve = replace(convolve, silu=settings["activation"] != "none")
    _require_state(node, past, convolve)
    return [replace(x, rows=node.emit(convolve))]


def stateless_convolution(node: Node, x: Input, weight: Input, bias: Input = None) -> list[Input]:
    """Conv, over an encoder's frames: each item is a segment, which starts from zeros."""
    require(node.tape.borders, "it would need the tokens before the step's")
    x = expect(x, PerToken, "the input")
    convolve = _depthwise(x, weight, bias, channels_last=False)
    node.settings(auto_pad=["NOTSET"], dilations=[[1]], strides=[[1]])
    require(node.attributes.get("group", 1) == x.rows.width, "it is not depthwise")
    require(node.attributes.get("pads") == [convolve.taps - 1, 0], "it is not causal")
    return [replace(x, rows=node.emit(convolve))]


def _depthwise(x: PerToken, weight: Input, bias: Input, *, channels_last: bool) -> plan.Convolve:
    weight, channels = expect(weight, Constant, "the weight"), x.rows.width
    shape = (1, 1, channels) if channels_last else (1, channels, 1)
    require(x.shape(2) != x.shape(1) == shape, "the input is not channels of tokens")
    require(weight.shape[:-1] == (channels, 1), "it is not depthwise")
    by_tap = replace(weight, array=weight.array[:, 0].T)
    shift = expect(bias, Constant, "the bias") if bias else None
    return plan.Convolve(x.rows, by_tap, Rows.new(channels), shift)


def gates(node: Node, a: Input, bias: Input, scale: Input, b: Input = None) -> list[Input]:
    decay = apply("mul", node, apply("softplus", node, apply("add", node, a, bias)), scale)
    return [decay, b and apply("sigmoid", node, b)]


def linear_attention(node: Node, *inputs: Input) -> list[Input]:
    node.settings(update_rule=["gated_delta"], state_window=[0])
    query, key, value, past, decay, beta = fixed_inputs(inputs, 6, "beta")
    roles = {"Q": query, "K": key, "V": value, "the decay": decay, "beta": beta}
    q, k, v, g, b = (vector(x, role) for role, x in roles.items())
    size = q.rows.width // operator.index(node.attributes["q_num_heads"])
    require(b.rows.width == node.attributes["kv_num_heads"], "beta is not one number a head")
    scale = node.attributes.get("scale") or size**-0.5
    rule = plan.DeltaRule(q.rows, k.rows, v.rows, g.rows, b.rows, size, scale, v.like().rows)
    _require_state(node, past, rule)
    return [v.holding(node.emit(rule))]


def _require_state(node: Node, past: Input, op: plan.Convolve | plan.DeltaRule) -> None:
    declared = math.prod(size or 0 for size in node.continues(past, 1).sizes)
    require(declared == op.state_size, "its state is not of the declared size")
