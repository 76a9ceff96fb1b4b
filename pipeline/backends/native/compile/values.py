"""What the lowering knows about each tensor of a graph."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.plan import Cache, Constant, Rows

MAX_EXACT_INTEGER = 2**24  # rows are float32


class Probe(NamedTuple):
    """A call with so many tokens cached and so many new. Only an encoder's has several items."""

    past: int
    new: int
    items: int = 1

    @property
    def total(self) -> int:
        return self.past + self.new

    @property
    def last_keys(self) -> Array:
        """If the graph asks for them: all new tokens but the first and the last are one span."""
        keys = np.arange(self.past, self.total)
        keys[1:-1] = self.total - 2
        return keys


def probes_for(context: int) -> tuple[Probe, ...]:
    """The last one fills the context, so that it shows any window."""
    longest = min(max(context, 64), 2**22)
    return Probe(0, 1), Probe(0, 5), Probe(3, 4), Probe(37, 1), Probe(longest - 3, 3)


ITEM_PROBES = Probe(0, 1), Probe(0, 5), Probe(0, 3, items=2)


@dataclass(frozen=True)
class PerToken:
    """A tensor of [*lead, tokens * fold, *dims]. A token's row is [*lead, fold, *dims].

    The batch axis, where there is one, has size 1: a graph is read as it runs on one sequence.
    """

    rows: Rows
    dims: tuple[int, ...]
    dtype: np.dtype[Any]
    fold: int = 1
    lead: tuple[int, ...] = (1,)

    @staticmethod
    def new(
        dims: tuple[int, ...], dtype: np.dtype[Any], fold: int = 1, lead: tuple[int, ...] = (1,)
    ) -> "PerToken":
        return PerToken(Rows.new(math.prod((*lead, fold, *dims))), dims, dtype, fold, lead)

    @property
    def rank(self) -> int:
        return len(self.shape(1))

    @property
    def is_vector(self) -> bool:
        """Whether all of a token's numbers lie along the last axis."""
        return self.dims[-1:] == (self.rows.width,)

    @property
    def is_batched(self) -> bool:
        """Whether it is [batch, tokens, ...]."""
        return (self.lead, self.fold) == ((1,), 1)

    def shape(self, tokens: int, items: int = 1) -> tuple[int, ...]:
        sizes = *self.lead, tokens * self.fold, *self.dims
        return sizes[0] * items, *sizes[1:]

    def like(self, last: int | None = None) -> "PerToken":
        """A new tensor of this shape, or with a last axis of another size."""
        dims = self.dims if last is None else (*self.dims[:-1], last)
        return PerToken.new(dims, self.dtype, self.fold, self.lead)

    def holding(self, rows: Rows) -> "PerToken":
        """This vector's other axes, around other rows."""
        return replace(self, rows=rows, dims=(*self.dims[:-1], rows.width))


@dataclass(frozen=True)
class Probed:
    """A function of a call's lengths alone, such as a mask, known by its value for each probe."""

    samples: tuple[Array, ...]


@dataclass(frozen=True)
class Past:
    """An input that continues from the last call, with the output that should continue it."""

    present: str
    sizes: tuple[int | None, ...] = ()  # after the batch axis; None stands for the cached tokens


@dataclass(frozen=True)
class Stored:
    """A layer's keys or values so far, which a later layer may attend to.

    `axes` spells the tensor's shape: batch, heads, tokens, size, and width for heads * size.
    """

    cache: Cache
    half: str
    axes: str = "bhts"


@dataclass(frozen=True)
class Squares:
    """A norm that is spelled out, as far as its divisor: mean(x * x) * gain + epsilon."""

    x: PerToken
    gain: float
    epsilon: float = 0
    is_root: bool = False


@dataclass(frozen=True)
class LastToken:
    """x[:, -1], with which a graph spares the other tokens its head. A plan does so by itself."""

    x: PerToken


@dataclass(frozen=True)
class Outside:
    """A tensor that is computed before an encoder's trunk. What reads it says how wide it is."""

    name: str


@dataclass(frozen=True)
class Scaled:
    """A dequantised weight of [..., lines, depth] that has not been computed."""

    parts: tuple[Constant, ...]  # codes, scales and perhaps zeros
    block: int
    is_transposed: bool = False


Value = Constant | Scaled | PerToken | Probed | Past | Stored | Squares | LastToken | Outside


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iub"
