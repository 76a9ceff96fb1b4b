"""Qwen2 and Qwen3: Llamas whose later layers may have a window. Qwen3 also norms Q and K."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from greenroom.pipeline.convert.families.llama import LlamaConfig, Projection


class Qwen2Config(LlamaConfig):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    max_position_embeddings: int = Field(default=32768, ge=2, le=1 << 21)
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the number of layers without a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if self.use_sliding_window and not self.sliding_window:
            raise ValueError("use_sliding_window needs a sliding_window")
        return self

    @property
    def context(self) -> int:
        return self.max_position_embeddings

    def has_bias(self, projection: Projection) -> bool:
        return projection == "qkv"

    def window(self, layer: int) -> int | None:
        if self.layer_types is None:
            slides = layer >= self.max_window_layers
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3Config(Qwen2Config):
    norms_heads: ClassVar[bool] = True
    head_dim: PositiveInt = 128

    def has_bias(self, projection: Projection) -> bool:
        return projection != "mlp" and self.attention_bias
