"""Phi-3, Phi-3.5 and Phi-4: the usual layer, whose products are fused."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, Dense
from greenroom.pipeline.convert.blocks.products import Product, fused
from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, with_rope_gathered
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.families.text import TextConfig


class Phi3(TextConfig):
    rotates_part = True

    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    max_position_embeddings: int = 4096
    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        # Even as a default, this outranks the same key among the rotary settings.
        config = with_rope_gathered({"original_max_position_embeddings": 4096} | config, {})
        for rope in (config[key] for key in ROPE_KEYS if isinstance(config.get(key), dict)):
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
                rope["rope_type"] = "longrope"
        return config

    def mixer(self, layer: int) -> Block:
        widths = [n * self.head_size for n in (self.num_attention_heads, *[self.kv_heads] * 2)]
        return self.attention(qkv=fused("self_attn.qkv_proj", widths), window=self.sliding_window)

    def ffn(self, layer: int) -> Block:
        inner = self.intermediate_size
        gate, up = fused("mlp.gate_up_proj", [inner, inner])
        return Dense(inner, ACTIVATIONS[self.hidden_act], up, Product("mlp.down_proj"), gate)
