"""The way of a token: into a step, and out of its logits as the next."""

from dataclasses import dataclass

from greenroom.kernels.draw import PICK_WIDTH
from greenroom.kernels.plan.operands import Rows, require


@dataclass(frozen=True, eq=False)
class Feed:
    """out = the row's token, its position, and whether its segment's inputs are supplied.

    The token goes into its lane's history. One that is FED_BACK is found there instead.
    """

    out: Rows

    def __post_init__(self) -> None:
        require(self.out.width == 3, "the output's width does not match")


@dataclass(frozen=True, eq=False)
class Take:
    """The rows whose logits are wanted, side by side. The head begins with these."""

    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width, "the output's width does not match")


@dataclass(frozen=True, eq=False)
class Sample:
    """Adjust the logits and draw, as the row's `Want` says; NO_TOKEN if none can be drawn.

    A segment's last row leaves its token in the lane's history, for the next step to feed back.
    """

    logits: Rows
    banned: tuple[int, ...]
    out: Rows


@dataclass(frozen=True, eq=False)
class Score:
    """out = the drawn token with any log-probabilities that are wanted: see `pick_of`."""

    logits: Rows
    drawn: Rows
    out: Rows

    def __post_init__(self) -> None:
        require((self.drawn.width, self.out.width) == (1, PICK_WIDTH), "the widths do not match")
