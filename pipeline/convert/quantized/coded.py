"""A quantised matrix, whatever way its checkpoint packs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from greenroom.kernels.arrays import Array

Reader = Callable[[Array], Array]  # from the numbers of some lines to a row for each


@dataclass(frozen=True)
class Coded:
    """[lines, depth], as torch.nn.Linear has it. Each number is (code - zero) * scale.

    A line has a scale and a zero for each group of columns. Nothing is read until it is asked for.
    """

    lines: int
    groups: Array  # each column's
    bits: int
    codes: Reader  # uint8, one code each, or 8-bit floats
    scales: Reader
    zeros: Reader | None = None  # floats have none

    def numbers(self) -> Array:
        lines = np.arange(self.lines)
        steps = self.codes(lines).astype(np.float32)
        if self.zeros:
            steps -= self.zeros(lines)[:, self.groups]
        steps *= self.scales(lines)[:, self.groups]
        return steps

    def is_like(self, other: "Coded") -> bool:
        """Whether their lines could be those of one matrix."""
        return self.bits == other.bits and np.array_equal(self.groups, other.groups)


def joined(parts: Sequence[Coded]) -> Coded:
    """The lines of like matrices, one after another. For small ones: any read is of them whole."""

    def read(field: str, lines: Array) -> Array:
        return np.concatenate([getattr(p, field)(np.arange(p.lines)) for p in parts])[lines]

    first, total = parts[0], sum(part.lines for part in parts)
    codes, scales, zeros = (partial(read, field) for field in ("codes", "scales", "zeros"))
    return Coded(total, first.groups, first.bits, codes, scales, zeros if first.zeros else None)
