"""Qwen2 and Qwen3, whose later layers may have a window. Qwen3 also norms Q and K."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.ffn import Dense, Experts
from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Block
from greenroom.pipeline.convert.config import Config, LayerCount
from greenroom.pipeline.convert.families.text import TextConfig


class Qwen2(TextConfig):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28  # despite its name, the number of layers without a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def mixer(self, layer: int) -> Block:
        out = Product("self_attn.o_proj")
        return self.attention(has_bias=True, out=out, window=self.window(layer))

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            slides = layer >= self.max_window_layers
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3(Qwen2):
    norms_heads = True

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def mixer(self, layer: int) -> Block:
        return self.attention(has_bias=self.attention_bias, window=self.window(layer))


class Routing(Config):
    """The keys of Qwen's mixtures of experts."""

    moe_intermediate_size: PositiveInt = 768
    num_experts_per_tok: PositiveInt = 8
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than num_experts")
        return self

    def experts(
        self, *, renormalises: bool, shared: tuple[Dense, Product] | None = None
    ) -> Experts:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return Experts("mlp.experts", Product("mlp.gate"), *sizes, renormalises, shared)


class Qwen3Moe(Routing, Qwen3):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def ffn(self, layer: int) -> Block:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().ffn(layer)
        return self.experts(renormalises=self.norm_topk_prob)
