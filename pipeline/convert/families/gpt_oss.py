"""gpt-oss: attention with learned sinks, by turns within a window, and clamped experts."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from greenroom.kernels.plan import Swiglu
from greenroom.pipeline.convert.blocks.experts.clamped import ClampedExperts
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.text import TextConfig
from greenroom.pipeline.package.settings import spelled

_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(TextConfig):
    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 150000}
    config_defaults: ClassVar[dict[str, Any]] = {"rope_parameters": _YARN}

    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: int = 131072
    rms_norm_eps: NonNegativeFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_local_experts: PositiveInt = spelled(128, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_local_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than num_local_experts")
        return self

    def mixer(self, layer: int) -> Block:
        slides = self.layer_types[layer] != "full_attention" if self.layer_types else layer % 2 == 0
        window = self.sliding_window if slides else None
        return self.attention(has_bias=self.attention_bias, window=window, sinks="self_attn.sinks")

    def ffn(self, layer: int) -> Block:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        router, swiglu = (
            Product("mlp.router", True),
            Swiglu(self.swiglu_alpha, 1, self.swiglu_limit),
        )
        return ClampedExperts("mlp.experts", router, *sizes, swiglu)
