"""Gemma 4's language model. Its full layers have larger heads, and may take their keys for values.

The small ones have per-layer embeddings and shared KV, and one has experts beside each dense FFN.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from greenroom.kernels.plan import MAX_HEAD_SIZE
from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.experts.gelu import GeluExperts
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, Dense, Experts, gated, gelu_tanh
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.models.per_layer import PerLayerBranch, PerLayerEmbeddings
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import Product, products
from greenroom.pipeline.convert.blocks.stack import Layer, Stack
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.gemma.common import FULL, GemmaText
from greenroom.pipeline.package.settings import Section

HeadSize = Annotated[int, Field(ge=2, le=MAX_HEAD_SIZE, multiple_of=2)]

_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


@dataclass(frozen=True)
class Gemma4Layer(Layer):
    experts: GeluExperts | None = None
    per_layer: PerLayerBranch | None = None

    def write(self, stack: Stack, x: str) -> str:
        graph, x = stack.graph, super().write(stack, x)
        if self.per_layer:
            x = graph.op("Add", x, self.per_layer.write(stack, x))
        return graph.op("Mul", x, graph.weight(f"{stack.layer}.layer_scalar", (1,)))

    def feed_forward(self, stack: Stack, x: str) -> str:
        if not (self.experts and (after := self.norms.after_ffn)):
            return super().feed_forward(stack, x)
        dense = self.ffn.write(stack, stack.norm(x, self.norms.ffn))
        both = (
            stack.norm(y, replace(after, name=f"{after.name}_{number}"))
            for number, y in enumerate([dense, self.experts.write(stack, x)], start=1)
        )
        return stack.graph.op("Add", x, stack.norm(stack.graph.op("Add", *both), after))


class LayerHeads(Section, extra="forbid"):
    head_dim: HeadSize | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4Text(GemmaText):
    vocab_size: PositiveInt = 262144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: LayerCount = 30
    num_key_value_heads: PositiveInt | None = 4
    sliding_window: PositiveInt = 512
    sliding_window_pattern: Any = None  # transformers does not read it
    pad_token_id: NonNegativeInt = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    # The published configs have the two global keys, and transformers saves them by layer.
    per_layer_config: dict[int, LayerHeads] | None = None  # type: ignore[assignment]
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_ropes(cls, config: Any) -> Any:
        is_bare = isinstance(config, dict) and not config.get("rope_parameters")
        return config | {"rope_parameters": _ROPES} if is_bare else config

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        layers = range(self.num_hidden_layers)
        if not set(self.per_layer_config or ()) <= set(layers):
            raise ValueError("per_layer_config names a layer past num_hidden_layers")
        if len({(self.slides(n), self._heads(n)) for n in layers}) > len(
            {*map(self.slides, layers)}
        ):
            raise ValueError("per_layer_config gives layers of one type different heads")
        if any(self.num_attention_heads % self._heads(n)[0] for n in layers):
            keys = "num_global_key_value_heads, or a layer's own number,"
            raise ValueError(f"{keys} does not divide num_attention_heads")
        if self.enable_moe_block:
            experts = self._experts
            if not (experts.inner and 0 < experts.chosen <= experts.count):
                raise ValueError("num_experts, top_k_experts or moe_intermediate_size is wrong")
            if ACTIVATIONS[self.hidden_act] is not gelu_tanh:
                raise ValueError(f"experts cannot have the hidden_activation {self.hidden_act}")
        return self

    def slides(self, layer: int) -> bool:
        slides = self.layer_types[layer] != FULL if self.layer_types else bool((layer + 1) % 6)
        return slides and layer < self.num_hidden_layers - 1

    def _heads(self, layer: int) -> tuple[int, int]:
        """How many heads of KV, and their size."""
        if "per_layer_config" in self.model_fields_set:
            own = (self.per_layer_config or {}).get(layer, LayerHeads())
            return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size
        if self.slides(layer):
            return self.kv_heads, self.head_size
        fewer = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return fewer or self.kv_heads, self.global_head_dim

    def mixer(self, layer: int) -> Attention:
        (kv_heads, size), slides = self._heads(layer), self.slides(layer)
        names = "qkk" if self.attention_k_eq_v and not slides else "qkv"
        return self.attention(
            has_bias=self.attention_bias,
            kv_heads=kv_heads,
            head_size=size,
            qkv=products("self_attn.{}_proj", *names, has_bias=self.attention_bias),
            scale=1.0,
            rotation=(self.sliding_rope if slides else self.rope).rotation(size, self.context),
            window=self.sliding_window if slides else None,
            v_norm=Norm(None, self.rms_norm_eps),
            kv_source=self.kv_source(layer, self.num_kv_shared_layers),
        )

    def ffn(self, layer: int) -> Dense:
        shares_kv = layer >= self.num_hidden_layers - self.num_kv_shared_layers
        inner = self.intermediate_size * (2 if self.use_double_wide_mlp and shares_kv else 1)
        return gated("mlp", inner, ACTIVATIONS[self.hidden_act])

    @property
    def _experts(self) -> Experts:
        sizes = self.num_experts or 0, self.top_k_experts or 0, self.moe_intermediate_size or 0
        return Experts("experts", Product("router.proj"), *sizes, renormalises=True)

    def model(self) -> LanguageModel:
        plain, size, epsilon = super().model(), self.hidden_size_per_layer_input, self.rms_norm_eps
        before = self.norm("pre_feedforward_layernorm_2")
        experts = GeluExperts(self._experts, before) if self.enable_moe_block else None
        branch = PerLayerBranch(size, ACTIVATIONS[self.hidden_act], epsilon) if size else None
        table = PerLayerEmbeddings(self.vocab_size_per_layer_input, size, epsilon) if size else None
        layers = [
            Gemma4Layer(**vars(each), experts=experts, per_layer=branch) for each in plain.layers
        ]
        return replace(plain, layers=layers, per_layer=table)
