"""Guessing, from a product's weights alone, which of its inputs are large.

A few inputs of a trained product are tens of times the others, and most of rounding's damage comes
through them. Training gives such an input small weights, and that tells them apart with no data.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import ceil_div

_MOST_COLUMNS = 1024  # that are looked at, of each matrix
_RUN = 128  # of adjacent ones
_INPUT_SIZES = 0.4, 10  # the guess is trusted only so far
_WEIGHT_SIZES = 0.1, 10
_TINY = np.float32(1e-30)


class Balance:
    """How to round some matrices of [depth, columns] that multiply the same input.

    Each depth's weights are multiplied by its `gain`, and so its input must be divided by that.
    Where that cannot be done, `may_rescale` is false and every gain is 1. The fit then weighs the
    squared error of each depth by its `importance`.
    """

    def __init__(
        self,
        name: str | None,
        depth: int,
        matrices: Sequence[Callable[[], Array]],
        *,
        may_rescale: bool,
    ) -> None:
        self.name = name
        self.depth = depth
        self.may_rescale = may_rescale
        self._matrices = matrices

    @property
    def gains(self) -> Array:
        gains: Array = self.vectors[0]
        return gains

    @property
    def importance(self) -> Array:
        importance: Array = self.vectors[1]
        return importance

    @cached_property
    def vectors(self) -> Array:
        """Both, in float32. Only operations that round alike on every processor lead to them."""
        weights = np.stack([_weight_sizes(matrix()) for matrix in self._matrices])
        # Values tell on a large input where queries and keys do not, so the least one counts.
        inputs = (1 / np.square(weights.min(axis=0).clip(*_WEIGHT_SIZES))).clip(*_INPUT_SIZES)
        gains = np.ones_like(inputs)
        if self.may_rescale:  # until an input and its largest weights are of one size
            gains = np.sqrt(inputs / weights.max(axis=0).clip(*_WEIGHT_SIZES))
        return np.stack([gains, np.square(inputs / gains)])


def _weight_sizes(matrix: Array) -> Array:
    """Each depth's mean magnitude, with every column counting alike, over that of a usual depth."""
    depth, columns = matrix.shape
    totals = np.zeros((depth, _RUN), np.float32)
    for first in range(0, columns, _RUN * ceil_div(columns, _MOST_COLUMNS)):
        run = matrix[:, first : first + _RUN].astype(np.float32, "C")  # so that sums round alike
        np.abs(run, out=run)
        with np.errstate(invalid="ignore"):
            run *= 1 / (run.sum(axis=0) + _TINY)
        totals[:, : run.shape[1]] += run
    sizes: Array = totals.sum(axis=1)
    return sizes / (np.median(sizes[sizes != 0]) if sizes.any() else 1)
