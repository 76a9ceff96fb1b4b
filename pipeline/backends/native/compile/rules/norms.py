"""Norms, as single operators or spelled out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from greenroom.kernels import plan
from greenroom.kernels.plan import Constant, Norm, require
from greenroom.pipeline.backends.native.compile.folding import axes_of
from greenroom.pipeline.backends.native.compile.rules.arithmetic import apply, number
from greenroom.pipeline.backends.native.compile.rules.node import Input, Node, expect
from greenroom.pipeline.backends.native.compile.values import PerToken, Squares

_TINY = 1e-30  # an epsilon that only keeps zeros from becoming NaN


def normalize(node: Node, x: PerToken, norm: Norm) -> PerToken:
    return replace(x, rows=node.emit(plan.Normalize(x.rows, norm, x.like().rows)))


def norm(centered: bool, node: Node, x: Input, weight: Input, bias: Input = None) -> list[Input]:
    x, weight = expect(x, PerToken, "the input"), expect(weight, Constant, "the weight")
    require(node.is_last_axis(x) and x.dims[-1:] == weight.shape, "it is not over the last axis")
    shift = expect(bias, Constant, "the bias") if bias else None
    settings = Norm(weight, node.attributes.get("epsilon", 1e-5), centered, shift)
    if node.operator == "LayerNormalization" and any(node.outputs[2:]):
        return [normalize(node, x, settings), None, _scale(node, x, settings)]
    return [normalize(node, x, settings)]


def _scale(node: Node, x: PerToken, norm: Norm) -> PerToken:
    out = x.like(1)
    node.emit(plan.NormScale(x.rows, norm, out.rows))
    return out


def skip_norm(
    centered: bool, node: Node, x: Input, skip: Input, weight: Input, *biases: Input
) -> list[Input]:
    """Only layer norm has a bias after it. Either may have one before it."""
    after, before = (*([] if centered else [None]), *biases, None, None)[:2]
    x = node.entered(x, *expect(weight, Constant, "the weight").shape)
    total = apply("add", node, apply("add", node, x, before) if before else x, skip)
    inner = replace(node, attributes={"epsilon": node.attributes.get("epsilon", 1e-12)})
    return [*norm(centered, inner, total, weight, after), None, None, total]


def gated_norm(node: Node, x: Input, weight: Input, gate: Input) -> list[Input]:
    x, weight = expect(x, PerToken, "the input"), expect(weight, Constant, "the weight")
    activation = node.settings(activation=["silu", "swish", "sigmoid"])["activation"]
    normed = normalize(node, x, Norm(weight, node.attributes.get("epsilon", 1e-5)))
    opened = apply("sigmoid" if activation == "sigmoid" else "silu", node, gate)
    return [apply("mul", node, normed, opened)]


def lp_norm(node: Node, x: Input) -> list[Input]:
    x = expect(x, PerToken, "the input")
    node.settings(p=[2])
    require(node.is_last_axis(x), "it is not over the last axis")
    return [_divided(node, Squares(x, gain=x.dims[-1]))]


def _divided(node: Node, squares: Squares) -> PerToken:
    return normalize(node, squares.x, _as_norm(squares))


def _root(node: Node, squares: Squares) -> PerToken:
    require(squares.is_root, "a sum of squares is supported only under a root")
    return apply("div", node, number(squares.gain**0.5), _scale(node, squares.x, _as_norm(squares)))


def _as_norm(squares: Squares) -> Norm:
    weight = Constant(None, np.full(squares.x.dims[-1], squares.gain**-0.5, np.float32))
    return Norm(weight, squares.epsilon / squares.gain or _TINY)


def reduced_input(node: Node, x: Input, axes: Input) -> PerToken:
    """The input of a reduction, which must be over the last axis and keep it."""
    x = expect(x, PerToken, "the input")
    over = axes_of(node.attributes, expect(axes, Constant, "axes").array if axes else None)
    require(x.dims and over in ((-1,), (x.rank - 1,)), "it is not over the last axis")
    node.settings(keepdims=[1])
    return x


def sum_of_squares(node: Node, x: Input, axes: Input = None) -> list[Input]:
    x = reduced_input(node, x, axes)
    return [Squares(x, gain=x.dims[-1])]


def mean(node: Node, x: Input, axes: Input = None) -> list[Input]:
    x = reduced_input(node, x, axes)
    match node.tape.writer(x.rows):
        case plan.Map("mul", (plan.Rows() as first, second)) if first == second:
            return [Squares(replace(x, rows=first), gain=1)]
    raise plan.PlanError("a mean is supported only within a norm")


def square(node: Node, x: Input, exponent: Input) -> list[Input]:
    require(expect(exponent, Constant, "the exponent").array.item() == 2, "it is not a square")
    return [apply("mul", node, x, x)]


def continue_norm(node: Node, inputs: Sequence[Input]) -> list[Input]:
    """The rule for any node that reads `Squares`: x / sqrt(squares + epsilon), step by step.

    A root that divides anything else, or multiplies it, is a magnitude, and is computed.
    """
    match node.operator, inputs:
        case "Add", [Squares(is_root=False) as squares, Constant(array=epsilon)]:
            return [replace(squares, epsilon=squares.epsilon + float(epsilon.item()))]
        case "Sqrt", [Squares(is_root=False) as squares]:
            return [replace(squares, is_root=True)]
        case "Div", [PerToken() as x, Squares(is_root=True) as squares] if (
            replace(x, dtype=squares.x.dtype) == squares.x
        ):
            return [_divided(node, replace(squares, x=x))]
        case "Div" | "Mul" | "Max" | "Min", _:
            operands = (_root(node, x) if isinstance(x, Squares) else x for x in inputs)
            return [apply(node.operator.lower(), node, *operands)]
    raise plan.PlanError("a sum of squares is supported only within a norm or a magnitude")
