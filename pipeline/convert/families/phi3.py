"""Phi-3, Phi-3.5 and Phi-4: the usual layer, whose products are fused."""

from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt, field_validator

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, Dense
from greenroom.pipeline.convert.blocks.products import Product, fused
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.families.text import TextConfig


class Phi3(TextConfig):
    # Even as a default, this outranks the same key among the rotary settings.
    config_defaults: ClassVar[dict[str, Any]] = {"original_max_position_embeddings": 4096}
    rotates_part = True

    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    max_position_embeddings: int = 4096
    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: PositiveInt | None = None

    @field_validator("rope", mode="before")
    @classmethod
    def _read_older_names(cls, rope: Any) -> Any:
        kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
        return rope | {"rope_type": "longrope"} if kind in ("su", "yarn") else rope

    def mixer(self, layer: int) -> Block:
        widths = [n * self.head_size for n in (self.num_attention_heads, *[self.kv_heads] * 2)]
        return self.attention(qkv=fused("self_attn.qkv_proj", widths), window=self.sliding_window)

    def ffn(self, layer: int) -> Block:
        inner = self.intermediate_size
        gate, up = fused("mlp.gate_up_proj", [inner, inner])
        return Dense(inner, ACTIVATIONS[self.hidden_act], up, Product("mlp.down_proj"), gate)
