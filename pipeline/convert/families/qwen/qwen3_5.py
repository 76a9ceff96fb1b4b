"""Qwen3.5: delta-rule layers, with gated attention in every fourth, and Qwen3-VL's tower."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.ffn import gated
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.models.mtp import MtpHead
from greenroom.pipeline.convert.blocks.products import Product, fused, products
from greenroom.pipeline.convert.blocks.recurrent import DeltaRule
from greenroom.pipeline.convert.blocks.stack import Block, Layer
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.qwen.joining import QwenVl
from greenroom.pipeline.convert.families.qwen.qwen import Routing
from greenroom.pipeline.convert.families.qwen.qwen3_vl import Vision
from greenroom.pipeline.convert.families.text import TextConfig


class Qwen35Text(TextConfig):
    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.25}
    rotates_part = norms_heads = True
    norm_offset = 1

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    # No value of these stops the model itself from converting.
    mtp_num_hidden_layers: Any = None
    mtp_use_dedicated_embeddings: Any = None

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self

    def model(self) -> LanguageModel:
        followed = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
        others = (key for key, value in followed.items() if getattr(self, key) not in (None, value))
        mtp = MtpHead(
            embedding_norm=self.norm("pre_fc_norm_embedding"),
            hidden_norm=self.norm("pre_fc_norm_hidden"),
            layer=Layer(self.norms(), self._gated_attention(), self.ffn(0)),
            final_norm=self.norm("norm"),
            unfollowed=next((f"{key} = {getattr(self, key)!r}" for key in others), None),
        )
        return replace(super().model(), mtp=mtp)

    def mixer(self, layer: int) -> Block:
        by_interval = bool((layer + 1) % self.full_attention_interval)
        if self.layer_types[layer] == "linear_attention" if self.layer_types else by_interval:
            keys = Heads(self.linear_num_key_heads, self.linear_key_head_dim)
            values = Heads(self.linear_num_value_heads, self.linear_value_head_dim)
            return DeltaRule(
                "linear_attn", keys, values, self.linear_conv_kernel_dim, self.rms_norm_eps
            )
        return self._gated_attention()

    def _gated_attention(self) -> Block:
        heads, bias = self.num_attention_heads, self.attention_bias
        q, gate = fused(
            "self_attn.q_proj", [heads * self.head_size] * 2, has_bias=bias, groups=heads
        )
        kv = products("self_attn.{}_proj", *"kv", has_bias=bias)
        return self.attention(has_bias=bias, qkv=[q, *kv], gate=gate)


class Qwen35MoeText(Routing, Qwen35Text):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def ffn(self, layer: int) -> Block:
        shared = gated("mlp.shared_expert", self.shared_expert_intermediate_size)
        return self.experts(renormalises=True, shared=(shared, Product("mlp.shared_expert_gate")))


class Qwen35(QwenVl):
    default_sections = (11, 11, 10)

    text_config: Qwen35Text
    vision_config: Vision
    image_token_id: int = 248056


class Qwen35Moe(Qwen35):
    text_config: Qwen35MoeText
