"""Layers in which the tokens of a picture see each other in both directions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from greenroom.pipeline.convert.writer import GraphWriter

_PORT, _HIDDEN = "last_keys", -1e30


@dataclass(frozen=True)
class Spans:
    """Each run of these placeholders is one span."""

    tokens: tuple[int, ...]
    longest: int

    def declare(self, graph: GraphWriter) -> dict[str, Any]:
        """Add the input that tells each token's last key. Returns the manifest's entry."""
        port = graph.input(_PORT, np.int64, ("batch", "sequence"))
        return {"last_key_input": port, "token_ids": list(self.tokens), "max_span": self.longest}

    def write_mask(self, graph: GraphWriter, total: str, window: int | None) -> str:
        """[batch, 1, new, total]. A window limits only how far back a token sees."""
        op, ints = graph.op, graph.ints
        keys = op("Range", ints(0), total, ints(1))
        is_seen = op("LessOrEqual", keys, op("Unsqueeze", _PORT, ints([1, 3])))
        if window:
            past = op("Sub", total, op("Gather", op("Shape", _PORT), ints(1)))
            own = op("Unsqueeze", op("Range", past, total, ints(1)), ints([1]))
            is_seen = op("And", is_seen, op("Greater", keys, op("Sub", own, ints(window))))
        return op("Where", is_seen, graph.number(0), graph.number(_HIDDEN))
