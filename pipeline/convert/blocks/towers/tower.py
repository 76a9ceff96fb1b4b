"""An encoder's stack, on [items, frames, width], in the form that both back ends run."""

from collections.abc import Mapping, Sequence

import numpy as np

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import GraphWriter

_HIDDEN = -1e30


class Tower(Stack):
    """`waves` are the cos and sin that rotate each frame, as [items, frames, pairs].

    `masks` has one from `key_mask` for each `Attention.window`, None included. Without one, each
    frame sees all of its item.
    """

    def __init__(
        self,
        graph: GraphWriter,
        width: int,
        waves: Sequence[str] = (),
        masks: Mapping[int | None, str] | None = None,
    ) -> None:
        super().__init__(graph, width)
        self._waves = waves
        self._masks = masks or {}

    def attend(self, attention: Attention, q: str, k: str, v: str) -> str:
        graph, heads, mask = self.graph, attention.heads, self._masks.get(attention.window)
        if (group := heads // attention.kv_heads) > 1:  # the operator wants one for each of Q's
            columns = np.arange(attention.kv_heads * attention.head_size)
            repeated = columns.reshape(attention.kv_heads, -1).repeat(group, 0).ravel()
            k, v = (graph.columns(x, repeated) for x in (k, v))
        if self._waves:
            q, k = (graph.op("RotaryEmbedding", x, *self._waves, num_heads=heads) for x in (q, k))
        return graph.op(
            "com.microsoft.MultiHeadAttention",
            *(q, k, v, *(["", "", mask] if mask else [])),
            num_heads=heads,
            scale=attention.scale,
        )


def key_mask(graph: GraphWriter, first: str, last: str) -> str:
    """From the first and the last key that each frame sees, as int64 [items, frames]."""
    frames = graph.op("Gather", graph.op("Shape", first), graph.ints(1))
    keys = graph.op("Range", graph.ints(0), frames, graph.ints(1))
    first, last = (graph.op("Unsqueeze", end, graph.ints([1, 3])) for end in (first, last))
    is_seen = graph.op(
        "And", graph.op("GreaterOrEqual", keys, first), graph.op("LessOrEqual", keys, last)
    )
    return graph.op("Where", is_seen, graph.number(0), graph.number(_HIDDEN))
