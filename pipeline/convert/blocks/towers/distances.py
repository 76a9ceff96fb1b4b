"""Attention's term for each of a few distances, as extra columns that rotate.

Any numbers on 2n consecutive distances are a sum of n waves. A query's pair of columns that holds
a wave's amplitudes, and a key's that holds (1, 0), each rotated by its own position, multiply to
that wave's value at their distance.
"""

from dataclasses import dataclass

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import round_up
from greenroom.pipeline.convert.blocks.rope import Rotation
from greenroom.pipeline.convert.blocks.towers.integers import Integers

_MULTIPLE = 16  # so that a head of a convenient size stays one


@dataclass(frozen=True)
class ByDistance:
    distances: range  # of a key behind its query. Those outside must be masked

    @property
    def columns(self) -> int:
        return round_up(len(self.distances), _MULTIPLE)

    @property
    def key(self) -> Array:
        return np.repeat([1.0, 0.0], self.columns // 2)

    def terms(self, by_distance: Array) -> Array:
        """From [distances, ...] to a query's [columns, ...]."""
        angles = np.outer(self._frequencies, self.distances)
        basis = np.vstack([np.cos(angles), -np.sin(angles)]) / len(angles)
        return np.tensordot(basis, by_distance, 1)

    def write_waves(self, positions: Integers) -> list[str]:
        """cos and sin, as [..., pairs]. All waves repeat together, so angles can stay small."""
        graph, within = positions.graph, (positions % (2 * self.columns)).op("Unsqueeze", [-1])
        return Rotation(tuple(self._frequencies)).write_waves(graph, graph.widen(within.name))

    @property
    def _frequencies(self) -> Array:
        """Odd multiples, whose sines and cosines are all orthogonal over `columns` distances."""
        return np.arange(1, self.columns, 2) * np.pi / self.columns
