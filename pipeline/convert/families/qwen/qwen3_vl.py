"""Qwen3-VL: its tower has learned positions, and its middle layers feed the decoder's first."""

import math
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, Dense, Experts
from greenroom.pipeline.convert.blocks.models.deepstack import Deepstack
from greenroom.pipeline.convert.blocks.models.language import LanguageModel
from greenroom.pipeline.convert.blocks.models.multimodal import Encoder, Multimodal
from greenroom.pipeline.convert.blocks.products import products
from greenroom.pipeline.convert.blocks.towers.patches import Patches
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.qwen.joining import QwenVl
from greenroom.pipeline.convert.families.qwen.qwen import Qwen3, Qwen3Moe
from greenroom.pipeline.convert.families.qwen.vision import QwenVision
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.package.settings import spelled


class Text(Qwen3):
    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 5e5}

    max_position_embeddings: int = 128000

    def window(self, layer: int) -> None:
        return None


class MoeText(Qwen3Moe):
    rope_defaults = Text.rope_defaults

    intermediate_size: PositiveInt = 5632
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: int = 128000
    moe_intermediate_size: PositiveInt = 1408
    num_experts: NonNegativeInt = spelled(60, "num_experts", "num_local_experts")
    num_experts_per_tok: PositiveInt = 4
    tie_word_embeddings: bool = True

    def window(self, layer: int) -> None:
        return None

    def experts(self, **_: Any) -> Experts:
        """transformers does not read `norm_topk_prob` here."""
        return super().experts(renormalises=True)


class Vision(QwenVision):
    """As Qwen3.5 has it too."""

    merger_names = ("norm", "linear_fc1", "linear_fc2")

    width: PositiveInt = spelled(1152, "hidden_size")
    depth: LayerCount = 27
    intermediate_size: PositiveInt = 4304
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    patch_size: PositiveInt = 16
    num_position_embeddings: PositiveInt = 2304

    def ffn(self) -> Dense:
        up, down = products("mlp.linear_fc{}", *"12", has_bias=True)
        return Dense(self.intermediate_size, ACTIVATIONS[self.hidden_act], up, down)

    def placed(self, graph: GraphWriter, prefix: str, x: str, patches: Patches) -> str:
        count = self.num_position_embeddings
        x = graph.op("Add", x, graph.weight(f"{prefix}.patch_embed.proj.bias", (self.width,)))
        table = graph.stored(f"{prefix}.pos_embed.weight", (count, self.width))
        return graph.op("Add", x, patches.stretched(table, math.isqrt(count)))


class DeepVision(Vision):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    @property
    def taps(self) -> list[int]:
        return [layer for layer in range(self.depth) if layer in self.deepstack_visual_indexes]

    def features(self, graph: GraphWriter, prefix: str, results: list[str]) -> str:
        parts = [super().features(graph, prefix, results)]
        for layer in self.taps:
            name = f"{prefix}.deepstack_merger_list.{self.deepstack_visual_indexes.index(layer)}"
            parts.append(self.merge(graph, name, results[layer], self.joined_width))
        return graph.op("Concat", *parts, axis=1)


class Qwen3Vl(QwenVl):
    default_sections = (24, 20, 20)

    text_config: Text
    vision_config: DeepVision

    def with_tower(self, text: LanguageModel) -> Multimodal:
        vision, taps = self.vision_config, len(self.vision_config.taps)
        encoder = Encoder("image", self.image_token_id, text.width * (1 + taps), vision.write)
        return Multimodal(Deepstack(**vars(text), depth=min(taps, len(text.layers))), [encoder])


class Qwen3VlMoe(Qwen3Vl):
    text_config: MoeText  # type: ignore[assignment]
