"""Norms of a token's whole row, and of each of its heads."""

from dataclasses import dataclass

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True)
class Norm:
    """An RMS norm that scales by gain * (offset + weight). Without a name, its weight is 1."""

    name: str | None
    epsilon: float
    offset: float = 0
    gain: float = 1

    def write(self, graph: GraphWriter, x: str, owner: str, width: int) -> str:
        """`owner` is the module that the name is relative to."""
        if self.name and (self.offset, self.gain) == (0, 1):
            weight = graph.weight(f"{owner}.{self.name}.weight", (width,))
        else:
            weight = self._folded(graph, owner, Heads(1, width))
        return graph.op("RMSNormalization", x, weight, epsilon=self.epsilon)

    def write_heads(self, graph: GraphWriter, x: str, owner: str, heads: Heads) -> str:
        weight, size = self._folded(graph, owner, heads), heads.padded_size
        x = graph.op("Reshape", x, graph.ints([0, 0, heads.count, size]))
        x = graph.op("RMSNormalization", x, weight, epsilon=self.epsilon * _filled(heads))
        return graph.op("Reshape", x, graph.ints([0, 0, heads.count * size]))

    def _folded(self, graph: GraphWriter, owner: str, heads: Heads) -> str:
        def fold(weight: Array) -> Array:
            weight = weight.astype(np.float32)
            weight = weight + self.offset if self.offset else weight
            return heads.pad(weight * (self.gain * _filled(heads) ** 0.5))

        if self.name:
            return graph.weight(f"{owner}.{self.name}.weight", (heads.size,), fold)
        name = f"{self.gain} for {heads.size} of {heads.padded_size} in {heads.parts}"
        return graph.constant(name, fold(np.ones(heads.size)))


@dataclass(frozen=True)
class LayerNorm(Norm):
    def write(self, graph: GraphWriter, x: str, owner: str, width: int) -> str:
        return graph.layer_norm(x, f"{owner}.{self.name}", width, self.epsilon)


def _filled(heads: Heads) -> float:
    """Padding dilutes a head's mean square by this factor; the weight and epsilon undo that."""
    return heads.size / heads.padded_size
