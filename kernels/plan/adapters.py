"""What low-rank adapters add to a product."""

from collections.abc import Callable
from dataclasses import dataclass

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan.operands import Constant, Rows, require


@dataclass(frozen=True, eq=False)
class Factors:
    """One adapter's change to one weight: scale * down @ up.

    `load` gives those two in float32, as [depth, rank] and [rank, width]. Only a target calls it.
    """

    rank: int
    scale: float
    load: Callable[[], tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class LowRank:
    """out = bias + x @ the factors of the segment's adapter, for a Linear's `addend`.

    Where there are none, out is the bias or else -0, and adding that changes no bit.
    """

    x: Rows
    widths: tuple[int, ...]  # of the Linear's weights
    factors: tuple[tuple[Factors | None, ...], ...]  # for each adapter from 1 on, and each weight
    out: Rows
    bias: Constant | None = None
    format: str = "float32"  # in which a target keeps the factors

    def __post_init__(self) -> None:
        require(sum(self.widths) == self.out.width, "the output's width does not match")
        require(all(len(own) == len(self.widths) for own in self.factors), "bad factors")
        require(self.rank > 0, "no adapter changes the product")
        require(not self.bias or self.bias.shape == (self.out.width,), "bad bias")
        require(self.format in ("float32", "float16"), f"factors cannot be {self.format}")

    @property
    def rank(self) -> int:
        """The highest."""
        return max((each.rank for own in self.factors for each in own if each), default=0)
