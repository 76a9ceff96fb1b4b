"""Light operations on each row, and the one sum across rows."""

from dataclasses import dataclass

from greenroom.kernels.plan.operands import Constant, Norm, Rows, Weight, format_of, require
from greenroom.kernels.weights.blocks import Quantized

# The order is the kernels' numbering.
MAP_ARITY = {
    "copy": 1,
    "sigmoid": 1,
    "silu": 1,
    "add": 2,
    "sub": 2,
    "mul": 2,
    "div": 2,
    "equal": 2,
    "where": 3,
    "gelu": 1,
    "gelu_tanh": 1,
    "tanh": 1,
    "softplus": 1,
    "max": 2,
    "min": 2,
    "cos": 1,
    "sin": 1,
    "floor": 1,
    "log": 1,
    "clip": 3,
}


@dataclass(frozen=True, eq=False)
class Normalize:
    """out = norm(x) + residual"""

    x: Rows
    norm: Norm
    out: Rows
    residual: Rows | None = None

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width, "the output's width does not match")
        require(self.x.width % self.norm.size == 0, "the norm's weight does not fit the row")
        require(not self.residual or self.residual.width == self.out.width, "bad residual")


@dataclass(frozen=True, eq=False)
class NormScale:
    """What the norm multiplies each of its runs by: 1 / sqrt(mean square + epsilon)."""

    x: Rows
    norm: Norm
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width * self.norm.size, "the norm does not fit the row")


@dataclass(frozen=True, eq=False)
class Map:
    """An elementwise function. A constant is one row for all; a width of 1 is broadcast."""

    function: str
    args: tuple[Rows | Constant, ...]
    out: Rows

    def __post_init__(self) -> None:
        require(MAP_ARITY[self.function] == len(self.args), "wrong number of operands")
        widths = {arg.width if isinstance(arg, Rows) else arg.array.size for arg in self.args}
        require(widths <= {1, self.out.width}, "the operands do not broadcast")


@dataclass(frozen=True, eq=False)
class Gather:
    """table[i] for each index, side by side. A negative one counts back; one outside gives NaN."""

    table: Weight
    index: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.format and len(self.shape) == 2, "the table is not a matrix")
        require(self.out.width == self.index.width * self.shape[1], "shapes do not match")

    @property
    def shape(self) -> tuple[int, ...]:
        """[entries, width]"""
        return self.table.shape[::-1] if isinstance(self.table, Quantized) else self.table.shape

    @property
    def format(self) -> str:
        return format_of(self.table)


@dataclass(frozen=True, eq=False)
class Select:
    """out = x[columns]"""

    x: Rows
    columns: tuple[int, ...]
    out: Rows

    def __post_init__(self) -> None:
        require(len(self.columns) == self.out.width, "the output's width does not match")
        require(0 <= min(self.columns) <= max(self.columns) < self.x.width, "no such column")


@dataclass(frozen=True, eq=False)
class CumSum:
    """The running total over each segment's rows."""

    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width == 1, "only one number a token can be summed")


@dataclass(frozen=True, eq=False)
class TopK:
    """The row's largest numbers, falling, and then their columns.

    NaN counts as, and becomes, -inf. A tie goes to the lower column.
    """

    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.out.width % 2 == 0 and self.out.width <= 2 * self.x.width, "k is too large")


@dataclass(frozen=True, eq=False)
class Softmax:
    x: Rows
    out: Rows

    def __post_init__(self) -> None:
        require(self.x.width == self.out.width, "the output's width does not match")


@dataclass(frozen=True, eq=False)
class Mix:
    """out = residual + weights @ parts, where each is a small matrix within the row.

    The parts lie side by side, and so do their weighted sums and each sum's weights.
    """

    parts: Rows
    weights: Rows | Constant
    out: Rows
    residual: Rows | None = None
    sums: int = 1

    def __post_init__(self) -> None:
        weights = self.weights.width if isinstance(self.weights, Rows) else self.weights.array.size
        (count, spare), (width, rest) = (divmod(n, self.sums) for n in (weights, self.out.width))
        fits = self.parts.width == count * width and not (spare or rest)
        require(fits, "the weights do not fit the parts")
        require(not self.residual or self.residual.width == self.out.width, "bad residual")
