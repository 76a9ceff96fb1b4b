"""Block-quantised weights, in the layout of ONNX Runtime's MatMulNBits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from greenroom.kernels.rounding import ceil_div
from greenroom.kernels.weights.balance import Balance

BLOCK = 32


class Blocks(NamedTuple):
    """Lines of numbers, in blocks. Each number is (code - zero) * scale."""

    codes: NDArray[np.uint8]  # [lines, blocks, BLOCK * bits / 8], low nibble first
    scales: NDArray[Any]  # [lines, blocks], of any float type
    zeros: NDArray[np.uint8]  # [lines, blocks]

    @staticmethod
    def empty(lines: int, count: int, bits: int) -> "Blocks":
        codes = np.empty((lines, count, BLOCK * bits // 8), np.uint8)
        return Blocks(codes, np.empty((lines, count), "f2"), np.empty((lines, count), np.uint8))

    def lines(self, chosen: Any) -> "Blocks":
        return Blocks(self.codes[chosen], self.scales[chosen], self.zeros[chosen])

    def byte_codes(self) -> NDArray[np.uint8]:
        """[lines, blocks, BLOCK]"""
        return self.codes if self.codes.shape[-1] == BLOCK else split_nibbles(self.codes)

    def widen(self) -> NDArray[np.float32]:
        """[lines, blocks * BLOCK]"""
        steps = self.byte_codes().astype(np.float32) - self.zeros[..., None]
        numbers: NDArray[np.float32] = steps * self.scales.astype(np.float32)[..., None]
        return numbers.reshape(len(numbers), -1)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight whose blocks are fetched, or computed, only if a target has no packed copy.

    A line is a column of a product's weight, or an entry of a table.
    """

    name: str | None
    bits: int
    lines: int
    depth: int
    load: Callable[[], Blocks]
    exact: Callable[[], NDArray[np.float32]] | None = None  # the matrix, if the blocks round it
    unrounded: Callable[[], NDArray[Any]] | None = None  # what `load` quantises, if it does
    balance: Balance | None = None  # the blocks hold the matrix times its gains

    @property
    def shape(self) -> tuple[int, int]:
        """As the right side of a product."""
        return self.depth, self.lines

    @property
    def nbytes(self) -> int:
        return self.lines * ceil_div(self.depth, BLOCK) * (BLOCK * self.bits // 8 + 3)

    def matrix(self) -> NDArray[np.float32]:
        return self.load().widen()[:, : self.depth].T


def split_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
