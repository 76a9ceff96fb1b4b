"""Matrix products, alone and as a mixture's experts."""

import math
from dataclasses import dataclass
from functools import cached_property

from greenroom.kernels.plan.adapters import Adapters
from greenroom.kernels.plan.operands import (
    Constant,
    Norm,
    Rows,
    Weight,
    format_of,
    require,
)

ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "tanh")


@dataclass(frozen=True, eq=False)
class Linear:
    """out = activation(norm(x) @ weights + bias) + residual; [in, out] weights side by side.

    When `gated` there are two weights, and only the first half is activated, to multiply the other.
    """

    x: Rows
    weights: tuple[Weight, ...]
    out: Rows
    norm: Norm | None = None
    bias: Constant | None = None
    residual: Rows | None = None
    gated: bool = False
    activation: str | None = None
    low: Rows | None = None  # LowRank's result
    adapters: Adapters | None = None  # low @ the row's `up` factors joins the product

    def __post_init__(self) -> None:
        shapes = [weight.shape for weight in self.weights]
        require(all(len(s) == 2 and s[0] == self.x.width for s in shapes), "shapes do not match")
        require(len(set(map(format_of, self.weights))) == 1, "the weights' types differ")
        require(self.activation in ACTIVATIONS, f"{self.activation} cannot follow a product")
        require(not self.gated or self.activation, "bad gate")
        widths = [shape[1] for shape in shapes]
        fits = widths == [self.out.width] * 2 if self.gated else sum(widths) == self.out.width
        require(fits, "the output's width does not match")
        require(not self.norm or self.norm.size == self.x.width, "the norm does not span the row")
        require(not self.bias or self.bias.shape == (sum(widths),), "bad bias")
        require(not self.residual or self.residual.width == self.out.width, "bad residual")
        if own := self.adapters:
            require((own.widths, own.gated) == (tuple(widths), self.gated), "bad adapters")
            require(self.low and self.low.width == own.low_width, "bad rows for the adapters")

    @property
    def format(self) -> str:
        return format_of(self.weights[0])


@dataclass(frozen=True)
class Swiglu:
    """g * sigmoid(alpha * g) * (u + beta), with the gate g below `limit`, and u within it."""

    alpha: float = 1
    beta: float = 0
    limit: float = math.inf

    def __post_init__(self) -> None:
        require(math.isfinite(self.alpha + self.beta), "SwiGLU's alpha or beta is not finite")
        require(self.limit > 0, "SwiGLU's limit is not positive")


@dataclass(frozen=True, eq=False)
class Experts:
    """For each of the row's choices, side by side: that expert's product, as in Linear.

    `x` is one input for all choices, or one for each. A choice out of range means expert 0.
    """

    x: Rows
    choices: Rows
    weights: tuple[tuple[Weight, ...], ...]  # for each expert
    out: Rows
    gated: bool = False
    activation: str | None = None
    bias: Constant | None = None  # [experts, columns]
    swiglu: Swiglu | None = None  # in place of the plain gate of SiLU

    def __post_init__(self) -> None:
        require(not self.bias or self.bias.shape[:-1] == (len(self.weights),), "bad bias")
        require(not self.swiglu or (self.gated and self.activation == "silu"), "bad gate")
        require(self.weights and self.out.width % self.choices.width == 0, "bad experts")
        require(self.x.width in (self.depth, self.depth * self.choices.width), "bad input")
        require(len({product.format for product in self.products}) == 1, "the experts differ")

    @property
    def depth(self) -> int:
        return self.weights[0][0].shape[0]

    @cached_property
    def products(self) -> tuple[Linear, ...]:
        """Each expert as if it stood alone, on rows that no plan holds."""
        x, out = Rows.new(self.depth), Rows.new(self.out.width // self.choices.width)

        def bias(number: int) -> Constant | None:
            return self.bias and Constant(None, self.bias.array[number])

        return tuple(
            Linear(x, own, out, bias=bias(number), gated=self.gated, activation=self.activation)
            for number, own in enumerate(self.weights)
        )
