"""Mistral: the usual layer, within one sliding window. Ministral 3 also sharpens far queries."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, QueryGain, Rope
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.config import LayerCount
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


class _Ministral3Rope(Rope):
    llama_4_scaling_beta: float = 0


_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3(TextConfig):
    vocab_size: PositiveInt = 131072
    intermediate_size: PositiveInt = 14336
    num_hidden_layers: LayerCount = 34
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: NonNegativeFloat = 1e-5
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention"]] | None = None
    rope: _Ministral3Rope = Field(validation_alias=AliasChoices(*ROPE_KEYS))

    @model_validator(mode="before")
    @classmethod
    def _default_to_yarn(cls, config: Any) -> Any:
        is_unset = isinstance(config, dict) and config.get("rope_parameters") is None
        return config | {"rope_parameters": _MINISTRAL3_ROPE} if is_unset else config

    def mixer(self, layer: int) -> Block:
        rate, period = self.rope.llama_4_scaling_beta, self.rope.original_max_position_embeddings
        gain = QueryGain(rate, period or self.context) if rate else None
        return self.attention(window=self.sliding_window, query_gain=gain)
