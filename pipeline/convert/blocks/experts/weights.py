"""One product of all of a layer's experts, from any form in which checkpoints keep it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.quantized import writing
from greenroom.pipeline.convert.quantized.coded import Coded, joined
from greenroom.pipeline.convert.quantized.layout import Layout
from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True)
class ExpertWeights:
    """Checkpoints keep each expert's `parts` apart, or all experts' in the one tensor `joint`.

    The parts' lines go by turns, which is the one order that ONNX Runtime's CPU kernel takes.
    """

    graph: GraphWriter
    module: str
    joint: str
    parts: tuple[str, ...]
    count: int
    shape: tuple[int, int]  # of a part

    def stored(self) -> str:
        """[experts, parts * lines, depth], in 16 bits if the checkpoint has them so."""
        if self._layouts:
            return writing.dequantized(self.graph, self._name, self._layouts)
        return self.graph.stacked(self._name, self.count, self._numbers)

    def floats(self) -> str:
        """The same in float32."""
        return self.stored() if self._layouts else self.graph.widen(self.stored())

    @property
    def packed_block(self) -> int | None:
        """Its size, if QMoE can keep the codes. At 8 bits ONNX Runtime's would round its input."""
        if not self._layouts or self._layouts[0].coded.bits != 4 or self.shape[1] % 2:
            return None
        return self._layouts[0].block

    def packed(self, block: int) -> list[str]:
        """QMoE's codes, scales and zeros, in blocks of a divisor of `packed_block`."""
        assert self._layouts
        layouts = [Layout(each.coded, each.lines, each.columns, block) for each in self._layouts]
        return writing.packed_experts(self.graph, self._name, layouts)

    @property
    def _name(self) -> str:
        return f"{self.module}.{self.joint}"

    @cached_property
    def _order(self) -> Array:
        return np.arange(len(self.parts) * self.shape[0]).reshape(len(self.parts), -1).T.ravel()

    def _sources(self, expert: int) -> list[tuple[str, tuple[int, ...], int | None]]:
        if self._name in self.graph.package.checkpoint:
            return [(self._name, (self.count, len(self._order), self.shape[1]), expert)]
        return [(f"{self.module}.{expert}.{part}.weight", self.shape, None) for part in self.parts]

    def _numbers(self, expert: int) -> Array:
        parts = [self.graph.package.checkpoint.tensor(*each) for each in self._sources(expert)]
        dtype = np.float32 if any(map(any, self._coded)) else None
        lines: Array = np.concatenate(parts, dtype=dtype)[self._order]
        return lines

    @cached_property
    def _coded(self) -> list[list[Coded | None]]:
        read = self.graph.package.checkpoint.coded
        return [[read(*each) for each in self._sources(expert)] for expert in range(self.count)]

    @cached_property
    def _layouts(self) -> list[Layout] | None:
        """None unless all are quantised alike, and take their input's columns in order."""
        first = self._coded[0][0]
        if not first or not all(c and c.is_like(first) for parts in self._coded for c in parts):
            return None
        like = Layout.of(first)
        if like.inputs is not None:
            return None
        experts = (joined(list(filter(None, parts))) for parts in self._coded)
        return [Layout(coded, self._order, like.columns, like.block) for coded in experts]
