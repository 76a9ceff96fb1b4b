"""Low-rank adapters: a row goes down to its adapter's rank here, and up again within a Linear."""

from collections.abc import Callable
from dataclasses import dataclass

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan.operands import Rows, require
from greenroom.kernels.rounding import round_up

STRIP = 16  # columns of a factor that the kernels take together


@dataclass(frozen=True, eq=False)
class Factors:
    """One adapter's change to one weight: down @ up.

    `load` gives those two in float32, as [depth, rank] and [rank, width]. Only a target calls it.
    """

    rank: int
    load: Callable[[], tuple[Array, Array]]


@dataclass(frozen=True, eq=False)
class Adapters:
    """All changes to one Linear. The first three fields tell of its weights."""

    depth: int
    widths: tuple[int, ...]
    gated: bool
    factors: tuple[tuple[Factors | None, ...], ...]  # for each adapter from 1 on, and each weight
    format: str = "float32"  # in which a target keeps them

    def __post_init__(self) -> None:
        require(all(len(own) == len(self.widths) for own in self.factors), "bad factors")
        require(any(map(any, self.factors)), "no adapter changes the product")
        require(self.format in ("float32", "float16"), f"factors cannot be {self.format}")

    @property
    def low_width(self) -> int:
        """Whole strips for any adapter's ranks, and then a column for its number."""
        most = max(sum(each.rank for each in own if each) for own in self.factors)
        return round_up(most, STRIP) + 1


@dataclass(frozen=True, eq=False)
class LowRank:
    """x @ each `down` of the segment's adapter, side by side; then zeros, and that adapter."""

    x: Rows
    adapters: Adapters
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.adapters.depth, "shapes do not match")
        require(self.out.width == self.adapters.low_width, "the output's width does not match")
