"""Self-attention. Its stack knows where the keys are: in a cache, or in the call's own frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.rope import QueryGain, Rotation
from greenroom.pipeline.convert.blocks.spans import Spans
from greenroom.pipeline.convert.blocks.stack import Stack


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    qkv: Sequence[Product]
    out: Product
    scale: float | None = None  # by default, one over the root of the head's size
    rotation: Rotation | None = None  # in a decoder; a tower is given its angles
    query_gain: QueryGain | None = None  # in a decoder
    window: int | None = None
    spans: Spans | None = None  # in a decoder, the tokens that see ahead
    score_cap: float | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    gate: Product | None = None  # its sigmoid scales the result
    kv_source: int | None = None  # in a decoder, an earlier layer whose KV serves as this one's
    sinks: str | None = None  # in a decoder: a tensor with one more score for each head's softmax

    def write(self, stack: Stack, x: str) -> str:
        graph = stack.graph
        query, kv = (stack.padded(Heads(n, self.head_size)) for n in (self.heads, self.kv_heads))

        @cache  # keys may serve as values too
        def project(product: Product, heads: Heads) -> str:
            return product.write(stack, x, stack.width, heads.width, edit_outputs=heads.pad)

        shapes, norms = (query, kv, kv), (self.q_norm, self.k_norm, self.v_norm)
        projected = list(map(project, self.qkv if self.kv_source is None else self.qkv[:1], shapes))
        q, *own_kv = (
            norm.write_heads(graph, y, stack.layer, heads) if norm else y
            for y, norm, heads in zip(projected, norms, shapes, strict=False)
        )
        y = stack.attend(self, q, *own_kv or ("", ""))
        if self.gate:
            y = graph.op("Mul", y, graph.op("Sigmoid", project(self.gate, query)))
        return self.out.write(stack, y, query.width, stack.width, edit_inputs=query.pad)
