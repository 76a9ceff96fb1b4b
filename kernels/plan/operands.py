"""What operations read and write: rows of buffers, constants and weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.weights.blocks import Quantized

# The order is the kernels' numbering.
WEIGHT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


class PlanError(ValueError):
    """The operands do not fit the operation."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise PlanError(problem)


@dataclass(frozen=True, eq=False)
class Buffer:
    """One row of `width` numbers for each token of a step."""

    width: int

    def __post_init__(self) -> None:
        require(self.width > 0, "a tensor is empty")


@dataclass(frozen=True)
class Rows:
    """Some adjacent columns of a buffer."""

    buffer: Buffer
    offset: int
    width: int

    @staticmethod
    def new(width: int) -> "Rows":
        return Rows(Buffer(width), 0, width)

    def columns(self, offset: int, width: int) -> "Rows":
        require(offset >= 0 and 0 < width <= self.width - offset, "a slice leaves its tensor")
        return Rows(self.buffer, self.offset + offset, width)


@dataclass(frozen=True, eq=False)
class Constant:
    """An array known before the step. Within a package, equal names mean equal content.

    One that came with a request has no name, and is never cached.
    """

    name: str | None
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


class Deferred(Constant):
    """Float32 numbers that are costly to find, and so wait until a target loads them."""

    _shape: tuple[int, ...]
    _compute: Callable[[], Array]

    def __init__(self, shape: tuple[int, ...], compute: Callable[[], Array]) -> None:
        vars(self).update(name=None, _shape=shape, _compute=compute)

    @cached_property
    def array(self) -> Array:
        return self._compute()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self._shape)


Weight = Constant | Quantized


def format_of(weight: Weight) -> str:
    """How its numbers are stored: "float32", "float16", "bfloat16", "int8" or "int4"."""
    if isinstance(weight, Quantized):
        require(weight.bits in (4, 8), f"{weight.bits}-bit weights are not supported")
        return f"int{weight.bits}"
    require(weight.array.dtype in WEIGHT_DTYPES, f"{weight.array.dtype} weights are not supported")
    return str(weight.array.dtype.name)


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of each run of `len(weight)` columns; when `centered`, layer norm.

    A product's norm may be one that `only_weighs`: it takes no moments, and so divides by nothing.
    """

    weight: Constant
    epsilon: float
    centered: bool = False
    bias: Constant | None = None
    only_weighs: bool = False

    def __post_init__(self) -> None:
        require(len(self.weight.shape) == 1 and self.size, "the norm's weight is not a vector")
        require(self.epsilon >= 0, "the norm's epsilon is negative")
        require(not self.bias or self.bias.shape == self.weight.shape, "bad bias for the norm")

    @property
    def size(self) -> int:
        return self.weight.shape[0]
