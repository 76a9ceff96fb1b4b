"""Per-layer embeddings: a second table of tokens, from which every layer gets a few numbers.

The table takes gigabytes, and a token's row is several times its embedding. So the decoder looks
rows up itself, and widens only those.
"""

from dataclasses import dataclass

from greenroom.pipeline.convert.blocks.ffn import Activation
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import GraphWriter


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """A token past the table, or one of `replaced`, takes the row of `stand_in`."""

    entries: int
    size: int  # of one layer's part
    epsilon: float
    replaced: tuple[int, ...] = ()
    stand_in: int = 0

    def write(self, stack: Stack, tokens: str, embeds: str, prefix: str, layers: int) -> list[str]:
        """Each layer's input: its part of the row, and of a projection of the embedding."""
        graph, parts = stack.graph, Heads(layers, self.size)
        table = graph.stored(f"{prefix}.embed_tokens_per_layer.weight", (self.entries, parts.width))
        rows = graph.widen(graph.op("Gather", table, self._entry(graph, tokens)))
        rows = graph.op("Mul", rows, graph.number((self.size / 2) ** 0.5))
        x = graph.linear(embeds, f"{prefix}.per_layer_model_projection", stack.width, parts.width)
        # The projection is meant to be divided by the root of the width, which only epsilon feels.
        norm = Norm("per_layer_projection_norm", self.epsilon * stack.width, gain=0.5**0.5)
        x = graph.op("Add", rows, norm.write_heads(graph, x, prefix, parts))
        inputs = [f"per_layer_input.{number}" for number in range(layers)]
        graph.op("Split", x, outputs=inputs, axis=-1, num_outputs=layers)
        return inputs

    def _entry(self, graph: GraphWriter, tokens: str) -> str:
        op, stand_in = graph.op, graph.ints(self.stand_in)
        is_within = op("Equal", op("Min", tokens, graph.ints(self.entries - 1)), tokens)
        entry = op("Where", is_within, tokens, stand_in)
        for token in self.replaced:
            entry = op("Where", op("Equal", tokens, graph.ints(token)), stand_in, entry)
        return entry


@dataclass(frozen=True)
class PerLayerBranch:
    """A gated FFN whose linear half is the layer's own input, and the norm after it."""

    size: int
    activation: Activation
    epsilon: float

    def write(self, stack: Stack, x: str) -> str:
        graph = stack.graph
        gate = Product("per_layer_input_gate").write(stack, x, stack.width, self.size)
        y = graph.op("Mul", self.activation(graph, gate), stack.layer_inputs[stack.number])
        y = Product("per_layer_projection").write(stack, y, self.size, stack.width)
        return stack.norm(y, Norm("post_per_layer_input_norm", self.epsilon))
