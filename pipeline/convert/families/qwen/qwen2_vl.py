"""Qwen2-VL, and Qwen2.5-VL, most of whose tower's layers see only a window."""

from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, Dense, gated
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import products
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.families.qwen.joining import QwenVl
from greenroom.pipeline.convert.families.qwen.qwen import Qwen2
from greenroom.pipeline.convert.families.qwen.vision import QwenVision
from greenroom.pipeline.package.settings import TokenIds, spelled


class Text(Qwen2):
    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}

    vocab_size: PositiveInt = 152064
    hidden_size: PositiveInt = 8192
    intermediate_size: PositiveInt = 29568
    num_hidden_layers: LayerCount = 80
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: float = Field(1e-5, ge=0)
    max_window_layers: int = 80
    eos_token_id: TokenIds = Field(default_factory=lambda: [151645])


class Vision(QwenVision):
    width: PositiveInt = spelled(1280, "embed_dim")
    out_width: PositiveInt = spelled(3584, "hidden_size")
    mlp_ratio: PositiveFloat = 4
    hidden_act: ActivationName = "quick_gelu"

    def ffn(self) -> Dense:
        up, down = products("mlp.fc{}", *"12", has_bias=True)
        return Dense(int(self.width * self.mlp_ratio), ACTIVATIONS[self.hidden_act], up, down)


class WindowedVision(QwenVision):
    norm_kind = Norm

    width: PositiveInt = spelled(3584, "hidden_size")
    intermediate_size: PositiveInt = 3420
    hidden_act: ActivationName = "silu"
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window_size < self.patch_size * self.spatial_merge_size:
            raise ValueError("window_size is less than one token's side")
        return self

    def ffn(self) -> Dense:
        return gated("mlp", self.intermediate_size, ACTIVATIONS[self.hidden_act], has_bias=True)

    def window(self, layer: int) -> int | None:
        side = self.window_size // (self.patch_size * self.spatial_merge_size)
        return None if layer in self.fullatt_block_indexes else side


class _Qwen2Vl(QwenVl):
    default_sections = (16, 24, 24)

    text_config: Text

    @model_validator(mode="before")
    @classmethod
    def _nest_text(cls, config: Any) -> Any:
        """Published configs have the language model's keys among their own."""
        is_flat = isinstance(config, dict) and config.get("text_config") is None
        return config | {"text_config": config} if is_flat else config

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if (
            sum(self.sections) != (pairs := self.text_config.rotating // 2)
            or min(self.sections) < 0
        ):
            raise ValueError(
                f"mrope_section {list(self.sections)} does not share out {pairs} pairs"
            )
        return self

    def pair_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, pairs in enumerate(self.sections) for _ in range(pairs))


class Qwen2Vl(_Qwen2Vl):
    vision_config: Vision


class Qwen25Vl(_Qwen2Vl):
    vision_config: WindowedVision
