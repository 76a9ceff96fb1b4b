"""A causal stack, with the ports that carry its KV and state from call to call."""

from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.rope import QueryGain, Rotation
from greenroom.pipeline.convert.blocks.spans import Spans
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import GraphWriter

SEQUENCE = ("batch", "sequence")
HEAD_MULTIPLE = 8  # what GroupQueryAttention demands of a head, and of each half that it rotates


class Decoder(Stack):
    """`io` lists its ports for the manifest.

    With `pair_axes`, positions have three axes, and each pair that rotates follows one of them.
    """

    def __init__(self, graph: GraphWriter, width: int, pair_axes: tuple[int, ...] = ()) -> None:
        super().__init__(graph, width)
        self._pair_axes = pair_axes
        self._tables: list[str] = []
        self._waves: dict[Rotation, list[str]] = {}
        self._gains: dict[QueryGain, str] = {}
        self._masks: dict[int | None, str] = {}  # by window
        self._described: dict[str, Any] = {}
        mask = graph.input("attention_mask", np.int64, ("batch", "total_sequence"))
        self.io: dict[str, Any] = {"attention_mask_input": mask, "kv_inputs": [], "kv_outputs": []}

        lengths = graph.op("ReduceSum", mask, graph.ints([1]), keepdims=0)
        last = graph.op("Sub", lengths, graph.ints(1))
        total = self._total = graph.op("Gather", graph.op("Shape", mask), graph.ints(1))
        self._lengths = [graph.op("Cast", value, to=TensorProto.INT32) for value in (last, total)]

    def tabulate(self, rotation: Rotation, positions: int) -> None:
        """Have all layers rotate whole heads by tables, inside their attention operator."""
        heads = Heads(1, rotation.width).padded_to(2 * HEAD_MULTIPLE, parts=2)
        frequencies = np.array(rotation.frequencies, np.float32)
        angles = heads.pad(np.outer(np.arange(positions, dtype=np.float32), frequencies))
        self._tables = [
            self.graph.constant(f"{wave.__name__}_cache", wave(angles, dtype="f8").astype("f4"))
            for wave in (np.cos, np.sin)
        ]

    def padded(self, heads: Heads) -> Heads:
        parts = 2 if self._tables else 1
        return heads.padded_to(parts * HEAD_MULTIPLE, parts)

    def attend(self, attention: Attention, q: str, k: str, v: str) -> str:
        graph, kv = self.graph, self.padded(Heads(attention.kv_heads, attention.head_size))
        if gain := attention.query_gain:
            if gain not in self._gains:
                self._gains[gain] = gain.write(graph, self._pairs_positions)
            q = graph.op("Mul", q, self._gains[gain])
        q = self.rotate(attention, q, attention.heads)
        if attention.kv_source is None:
            k = self.rotate(attention, k, kv.count)
            pasts, presents = self._carry_kv(kv)
        else:  # it adds no tokens to the other layer's present
            none = graph.ints([0, kv.count * kv.padded_size])
            shape = graph.op("Concat", graph.op("Shape", q, end=1), none, axis=0)
            k = v = graph.op("ConstantOfShape", shape)
            pasts, presents = _kv_names("present", attention.kv_source), []
        self._described = self._described or {
            "type": "grouped_query_attention",
            "num_attention_heads": attention.heads,
            "num_kv_heads": kv.count,
            "head_dim": kv.padded_size,
        }
        optional, spans = self._tables, attention.spans
        if spans:  # the operator has no window of its own unless it is causal
            optional = [*(optional or ["", ""]), "", self._mask(spans, attention.window)]
        if attention.sinks:
            sinks = graph.weight(f"{self.layer}.{attention.sinks}", (attention.heads,))
            optional = [*optional, *[""] * (4 - len(optional)), sinks]
        return graph.op(
            "com.microsoft.GroupQueryAttention",
            *(q, k, v, *pasts, *self._lengths, *optional),
            outputs=["", *presents],
            num_heads=attention.heads,
            kv_num_heads=kv.count,
            do_rotary=int(bool(self._tables)),
            scale=attention.scale or (kv.size**-0.5 if kv.padding else None),
            causal=0 if spans else None,
            local_window_size=None if spans else attention.window,
            softcap=attention.score_cap,
        )

    def rotate(self, attention: Attention, x: str, heads: int) -> str:
        if self._tables or not (rotation := attention.rotation):
            return x
        if rotation not in self._waves:
            is_long = self._is_longer(rotation.longest_short) if rotation.long_frequencies else ""
            self._waves[rotation] = rotation.write_waves(self.graph, self._pairs_positions, is_long)
        waves, width = self._waves[rotation], rotation.width
        return self.graph.op(
            "RotaryEmbedding", x, *waves, num_heads=heads, rotary_embedding_dim=width
        )

    def state(self, kind: str, shape: tuple[int, ...]) -> tuple[str, str]:
        """The input and the output that carry one of this layer's states."""
        past = self.graph.input(f"past.{self.number}.{kind}", np.float32, ("batch", *shape))
        present = self.graph.output(f"present.{self.number}.{kind}", ("batch", *shape))
        self.io.setdefault("state_pairs", []).append({"input": past, "output": present})
        return past, present

    def describe(self, *, context: int, vocab_size: int) -> dict[str, Any]:
        """The manifest's `model`."""
        sizes = {"max_sequence_length": context, "vocab_size": vocab_size}
        return sizes | {"attention": self._described}

    def _is_longer(self, length: int) -> str:
        """Whether the whole sequence is, which a call on a part of it cannot tell by itself."""
        port = self.graph.input("is_long", bool, SEQUENCE)
        self.io["length_switch"] = {"input": port, "after": length}
        return self.graph.op("Unsqueeze", port, self.graph.ints([2]))

    @cached_property
    def tokens(self) -> str:
        self.io["token_input"] = "input_ids"
        return self.graph.input("input_ids", np.int64, SEQUENCE)

    def _carry_kv(self, kv: Heads) -> tuple[list[str], list[str]]:
        graph, number = self.graph, self.number
        past, present = (
            ("batch", kv.count, f"{n}_sequence", kv.padded_size) for n in ("past", "kv")
        )
        pasts = [graph.input(name, "f4", past) for name in _kv_names("past_key_values", number)]
        presents = [graph.output(name, present) for name in _kv_names("present", number)]
        self.io["kv_inputs"] += pasts
        self.io["kv_outputs"] += presents
        return pasts, presents

    def _mask(self, spans: Spans, window: int | None) -> str:
        if not self._masks:
            self.io["bidirectional"] = spans.declare(self.graph)
        if window not in self._masks:
            self._masks[window] = spans.write_mask(self.graph, self._total, window)
        return self._masks[window]

    @cached_property
    def _pairs_positions(self) -> str:
        """As floats: [batch, tokens, pairs], or 1 for all pairs."""
        graph, axes = self.graph, self._pair_axes
        port = graph.input("position_ids", np.int64, (3, *SEQUENCE) if axes else SEQUENCE)
        self.io["position_ids_input"] = port
        if not axes:
            return graph.op("Unsqueeze", graph.widen(port), graph.ints([2]))
        by_axis = graph.op("Transpose", graph.widen(port), perm=[1, 2, 0])
        return graph.op("Gather", by_axis, graph.ints(list(axes)), axis=2)


def _kv_names(kind: str, layer: int) -> list[str]:
    return [f"{kind}.{layer}.key", f"{kind}.{layer}.value"]
