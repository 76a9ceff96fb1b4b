"""What the lowering knows about each tensor of a graph."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from greenroom.kernels.plan import Array, Constant, Rows

# Lengths of the masks on which a mask subgraph is evaluated, to learn what it computes.
PROBE_LENGTHS = (1, 5, 38)
MAX_EXACT_INTEGER = 2**24  # rows are float32


@dataclass(frozen=True)
class PerToken:
    """A tensor of [batch, tokens * fold, *dims], held as one row a token."""

    rows: Rows
    dims: tuple[int, ...]
    dtype: np.dtype[Any]
    fold: int = 1

    @staticmethod
    def new(dims: tuple[int, ...], dtype: np.dtype[Any], fold: int = 1) -> "PerToken":
        return PerToken(Rows.new(fold * math.prod(dims)), dims, dtype, fold)

    @property
    def rank(self) -> int:
        return 2 + len(self.dims)


@dataclass(frozen=True)
class FromMask:
    """A function of the attention mask alone, known by its value for each probe."""

    samples: tuple[Array, ...]

    @staticmethod
    def mask(dtype: np.dtype[Any]) -> "FromMask":
        return FromMask(tuple(np.ones((1, length), dtype) for length in PROBE_LENGTHS))

    def is_length_plus(self, offset: int) -> bool:
        return all(
            sample.size == 1 and sample.item() == length + offset
            for sample, length in zip(self.samples, PROBE_LENGTHS, strict=True)
        )


@dataclass(frozen=True)
class Past:
    """A KV input, with the output that should continue it."""

    present: str


Value = Constant | PerToken | FromMask | Past


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iub"
