"""What language models' configs share, and the layer that most have. A family states the rest."""

from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveInt, model_validator

from greenroom.kernels.plan import MAX_HEAD_SIZE
from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, gated
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product, products
from greenroom.pipeline.convert.blocks.rope import ROPE_KEYS, Rope, Rotation, with_rope_gathered
from greenroom.pipeline.convert.blocks.stack import Block, Layer, Norms
from greenroom.pipeline.convert.config import LayerCount, ModelConfig
from greenroom.pipeline.package.settings import TokenIds


class TextConfig(ModelConfig):
    rope_defaults: ClassVar[dict[str, Any]] = {}
    config_defaults: ClassVar[dict[str, Any]] = {}  # for keys that the rotary settings come from
    rotates_part: ClassVar[bool] = False  # whether it heeds `partial_rotary_factor`
    norm_offset: ClassVar[float] = 0  # 1 where norms scale by 1 + weight
    norms_heads: ClassVar[bool] = False  # whether each head of Q and K has a norm

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: ActivationName = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = Field(default_factory=list)
    layer_types: list[Any] | None = None  # a family that heeds these says which it knows
    rope: Rope = Field(validation_alias=AliasChoices(*ROPE_KEYS))

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        unset = {key: v for key, v in cls.config_defaults.items() if config.get(key) is None}
        return with_rope_gathered(config | unset, cls.rope_defaults)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not 2 <= self.max_position_embeddings <= 1 << 21:
            raise ValueError("max_position_embeddings is not between 2 and 2,097,152")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size > MAX_HEAD_SIZE:
            raise ValueError(f"a head of size {self.head_size} is over {MAX_HEAD_SIZE}")
        if not self.rotating or self.rotating % 2:
            raise ValueError(f"a head of size {self.rotating} cannot be rotated in pairs")
        counts = {len(self.rope.short_factor), len(self.rope.long_factor)}
        if self.rope.kind == "longrope" and counts != {pairs := self.rotating // 2}:
            raise ValueError(f"short_factor and long_factor must each have {pairs} entries")
        part = self.rope.partial_rotary_factor
        if self.rope.is_scaled and part != 1 and not self.rotates_part:
            raise ValueError(f"partial_rotary_factor {part} cannot be scaled")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotating(self) -> int:
        """How many of a head's columns."""
        is_part = self.rotates_part and self.rope.kind != "proportional"
        return int(self.head_size * (self.rope.partial_rotary_factor if is_part else 1))

    @cached_property
    def rotation(self) -> Rotation:
        return self.rope.rotation(self.rotating, self.max_position_embeddings)

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    def model(self) -> LanguageModel:
        return LanguageModel(
            vocab_size=self.vocab_size,
            width=self.hidden_size,
            context=self.context,
            layers=[
                Layer(self.norms(), self.mixer(number), self.ffn(number))
                for number in range(self.num_hidden_layers)
            ],
            final_norm=self.norm("norm"),
            is_tied=self.tie_word_embeddings,
            eos_tokens=self.eos_token_id,
        )

    def norms(self) -> Norms:
        return Norms(self.norm("input_layernorm"), self.norm("post_attention_layernorm"))

    def mixer(self, layer: int) -> Block:
        return self.attention()

    def ffn(self, layer: int) -> Block:
        return gated("mlp", self.intermediate_size, ACTIVATIONS[self.hidden_act])

    def norm(self, name: str) -> Norm:
        return Norm(name, self.rms_norm_eps, self.norm_offset)

    def attention(self, *, has_bias: bool = False, **changes: Any) -> Attention:
        """The usual one, but for `changes` to its fields."""
        usual: dict[str, Any] = {
            "heads": self.num_attention_heads,
            "kv_heads": self.kv_heads,
            "head_size": self.head_size,
            "qkv": products("self_attn.{}_proj", *"qkv", has_bias=has_bias),
            "out": Product("self_attn.o_proj", has_bias),
            "scale": self.head_size**-0.5,
            "rotation": self.rotation,
        }
        if self.norms_heads:
            usual |= {name: self.norm(f"self_attn.{name}") for name in ("q_norm", "k_norm")}
        return Attention(**usual | changes)
