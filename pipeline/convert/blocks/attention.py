"""Causal self-attention over a KV cache, in the form that both back ends run."""

from typing import Any

import numpy as np
from onnx import TensorProto

from greenroom.pipeline.convert.writer import GraphWriter


class CachedAttention:
    """Gives a decoder its mask and its KV ports, and lists them in `io` for the manifest."""

    def __init__(self, graph: GraphWriter, heads: int, kv_heads: int, head_size: int) -> None:
        self._graph = graph
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        mask = graph.input("attention_mask", np.int64, ("batch", "total_sequence"))
        self.io: dict[str, Any] = {"attention_mask_input": mask, "kv_inputs": [], "kv_outputs": []}

        lengths = graph.op("ReduceSum", mask, graph.ints([1]), keepdims=0)
        last = graph.op("Sub", lengths, graph.ints(1))
        total = graph.op("Gather", graph.op("Shape", mask), graph.ints(1))
        self._lengths = [graph.op("Cast", value, to=TensorProto.INT32) for value in (last, total)]

    def attend(self, number: int, qkv: list[str], *rotary_tables: str, **attributes: Any) -> str:
        graph, halves = self._graph, (f"{number}.key", f"{number}.value")
        past = [graph.input(f"past_key_values.{h}", "f4", self._shape("past")) for h in halves]
        present = [graph.output(f"present.{h}", self._shape("kv")) for h in halves]
        self.io["kv_inputs"] += past
        self.io["kv_outputs"] += present
        return graph.op(
            "com.microsoft.GroupQueryAttention",
            *qkv,
            *past,
            *self._lengths,
            *rotary_tables,
            outputs=["", *present],
            num_heads=self._heads,
            kv_num_heads=self._kv_heads,
            do_rotary=int(bool(rotary_tables)),
            **attributes,
        )

    def describe(self, *, context: int, vocab_size: int) -> dict[str, Any]:
        """The manifest's `model`."""
        attention = {
            "type": "grouped_query_attention",
            "num_attention_heads": self._heads,
            "num_kv_heads": self._kv_heads,
            "head_dim": self._head_size,
        }
        return {"max_sequence_length": context, "vocab_size": vocab_size, "attention": attention}

    def _shape(self, length: str) -> tuple[str | int, ...]:
        return ("batch", self._kv_heads, f"{length}_sequence", self._head_size)
