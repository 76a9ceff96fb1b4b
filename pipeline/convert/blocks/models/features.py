"""An encoder's features, as the embedding puts them in the place of placeholder tokens."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True)
class Features:
    rows: str  # [placeholders, width]
    width: int
    token: int

    def over(self, graph: GraphWriter, x: str, tokens: str) -> str:
        """`x`, but that the n-th placeholder takes the n-th row."""
        is_own = graph.op("Equal", tokens, graph.ints(self.token))
        seen = graph.op("CumSum", graph.op("Cast", is_own, to=TensorProto.INT64), graph.ints(1))
        # Row 0 serves the tokens before the first placeholder, so the table is never empty.
        name = f"no_{self.rows.removesuffix('_features')}"
        filler = graph.constant(name, np.zeros((1, self.width), np.float32))
        own = graph.op("Gather", graph.op("Concat", filler, self.rows, axis=0), seen)
        return graph.op("Where", graph.op("Unsqueeze", is_own, graph.ints([2])), own, x)
