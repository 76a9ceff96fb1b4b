"""Mistral: the usual layer, within one sliding window."""

from typing import Literal

from pydantic import PositiveInt

from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.families.text import TextConfig


class Mistral(TextConfig):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: int = 131072
    sliding_window: PositiveInt | None = 4096
    # With these, transformers takes the checkpoint for a Ministral.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def mixer(self, layer: int) -> Block:
        slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
        return self.attention(window=self.sliding_window if slides else None)
