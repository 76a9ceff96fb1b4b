"""Attention heads, and the zeros that make their size one that ONNX Runtime takes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from greenroom.kernels.arrays import Array


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    padding: int = 0
    parts: int = 1  # the padding is shared out, to follow each of so many parts of a head

    @property
    def width(self) -> int:
        """In the checkpoint."""
        return self.count * self.size

    @property
    def padded_size(self) -> int:
        return self.size + self.padding

    def padded_to(self, multiple: int, parts: int = 1) -> Self:
        return replace(self, padding=-self.size % multiple, parts=parts)

    def pad(self, array: Array) -> Array:
        """On the last axis. The zeros change no result."""
        if not self.padding:
            return array
        parts = array.reshape(-1, self.size // self.parts)
        padded = np.pad(parts, [(0, 0), (0, self.padding // self.parts)])
        return padded.reshape(*array.shape[:-1], -1)
