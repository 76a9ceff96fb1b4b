"""Llama: the usual layer, with biases if its config says so."""

from pydantic import PositiveInt

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, gated
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.families.text import TextConfig


class Llama(TextConfig):
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    attention_chunk_size: PositiveInt | None = None

    @property
    def context(self) -> int:
        """transformers cuts a Llama's cache to a window, but not its mask: we end before that."""
        limits = (self.max_position_embeddings, self.sliding_window, self.attention_chunk_size)
        return min(filter(None, limits))

    def mixer(self, layer: int) -> Block:
        return self.attention(has_bias=self.attention_bias)

    def ffn(self, layer: int) -> Block:
        activation = ACTIVATIONS[self.hidden_act]
        return gated("mlp", self.intermediate_size, activation, has_bias=self.mlp_bias)
