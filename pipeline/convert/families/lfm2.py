"""LFM2: short convolutions, with attention in some layers."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from greenroom.kernels.rounding import round_up
from greenroom.pipeline.convert.blocks.ffn import Dense, silu
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.products import Product, products
from greenroom.pipeline.convert.blocks.recurrent import ShortConvolution
from greenroom.pipeline.convert.blocks.stack import Block, Norms
from greenroom.pipeline.convert.families.text import TextConfig
from greenroom.pipeline.package.settings import spelled


class Lfm2(TextConfig):
    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}

    vocab_size: PositiveInt = 65536
    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = spelled(12288, "block_ff_dim", "intermediate_size")
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: int = 128000
    rms_norm_eps: NonNegativeFloat = spelled(1e-5, "norm_eps")
    tie_word_embeddings: bool = spelled(True, "tie_embedding", "tie_word_embeddings")
    taps: int = Field(3, ge=2, validation_alias="conv_L_cache")
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["full_attention", "conv"]] | None = None

    def model(self) -> LanguageModel:
        return replace(super().model(), final_norm=self.norm("embedding_norm"))

    def norms(self) -> Norms:
        return Norms(self.norm("operator_norm"), self.norm("ffn_norm"))

    def mixer(self, layer: int) -> Block:
        is_listed = self.full_attn_idxs is None or layer in self.full_attn_idxs
        if self.layer_types[layer] == "conv" if self.layer_types else not is_listed:
            return ShortConvolution("conv", self.taps, self.conv_bias)
        q_norm, k_norm = (self.norm(f"self_attn.{name}_layernorm") for name in "qk")
        return self.attention(out=Product("self_attn.out_proj"), q_norm=q_norm, k_norm=k_norm)

    def ffn(self, layer: int) -> Block:
        inner = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = inner * 2 // 3
            if self.block_ffn_dim_multiplier:
                inner = int(inner * self.block_ffn_dim_multiplier)
                inner = round_up(inner, self.block_multiple_of)
        return Dense(inner, silu, *products("feed_forward.w{}", *"321"))
