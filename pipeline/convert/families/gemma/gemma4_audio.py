"""Gemma 4's ear: two convolutions that quarter the frames, then a conformer."""

from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.towers.clipping import clippable_linear
from greenroom.pipeline.convert.blocks.towers.conformer import (
    Conformer,
    ConformerNames,
    ConformerWriter,
    timing_signals,
)
from greenroom.pipeline.convert.config import Config, LayerCount
from greenroom.pipeline.convert.writer import GraphWriter

_TOWER = "model.audio_tower"
_NAMES = ConformerNames(
    feed_forwards=("feed_forward1", "feed_forward2"),
    attention="self_attn",
    attention_norms=("norm_pre_attn", "norm_post_attn"),
    attention_output="self_attn.post",
    position_projection="self_attn.relative_k_proj",
    last_norm="norm_out",
)


class Audio(Config):
    hidden_size: PositiveInt = 1024
    num_hidden_layers: LayerCount = 12
    num_attention_heads: PositiveInt = 8
    hidden_act: Literal["silu", "swish"] = "silu"
    subsampling_conv_channels: tuple[Annotated[int, Field(ge=4)], PositiveInt] = (128, 32)
    conv_kernel_size: PositiveInt = 5
    residual_weight: float = 0.5
    attention_chunk_size: PositiveInt = 12
    attention_context_left: int = Field(default=13, ge=2, le=1024)
    attention_context_right: int = Field(default=0, ge=0, le=1024)
    attention_logit_cap: PositiveFloat = 50
    attention_invalid_logits_value: float = -1e9
    use_clipped_linears: bool = True
    rms_norm_eps: float = 1e-6
    gradient_clipping: PositiveFloat = 1e10
    output_proj_dims: PositiveInt = 1536

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise ValueError("the audio model's width must be even, and fit num_attention_heads")
        if self.attention_invalid_logits_value > -self.attention_logit_cap - 20:
            raise ValueError("attention_invalid_logits_value is too high to hide a frame")
        return self

    @property
    def width(self) -> int:
        return self.output_proj_dims

    def _conformer(self) -> Conformer:
        # Both contexts count the frame itself, and the left is one frame shorter than it says.
        behind, ahead = self.attention_context_left - 1, self.attention_context_right
        distances = range(min(0, 1 - ahead), behind)
        # Positions count down from the middle of a chunk's context, and stop at 0.
        middle = (self.attention_chunk_size + behind + ahead) // 2
        positions = np.array(distances) + middle - behind
        return Conformer(
            _NAMES,
            partial(clippable_linear, self.use_clipped_linears),
            self.hidden_size,
            self.num_attention_heads,
            distances,
            signals=timing_signals(positions, self.hidden_size) * (positions >= 0)[:, np.newaxis],
            logit_cap=self.attention_logit_cap,
            kernel_size=self.conv_kernel_size,
            convolution_epsilon=self.rms_norm_eps,
            residual_weight=self.residual_weight,
            largest_value=self.gradient_clipping,
            key_scale=float(np.log2(1 + np.e)),
        )

    def write(self, graph: GraphWriter) -> str:
        """To [tokens, width], without the padding."""
        width, channels = self.hidden_size, self.subsampling_conv_channels
        bins = channels[0] // 4 * 4  # transformers sizes the first product by the channels
        x = graph.input("input_features", np.float32, ("sounds", "frames", bins))
        is_real = graph.input("input_features_mask", bool, ("sounds", "frames"))

        stem = graph.scope = f"{_TOWER}.subsample_conv_projection"
        x = graph.op("Unsqueeze", x, graph.ints([3]))
        for number, (inputs, outputs) in enumerate([(1, channels[0]), channels]):
            mask = graph.op("Unsqueeze", graph.widen(is_real), graph.ints([2, 3]))
            x = graph.op("Transpose", graph.op("Mul", x, mask), perm=[0, 3, 1, 2])
            kernel = graph.weight(f"{stem}.layer{number}.conv.weight", (outputs, inputs, 3, 3))
            x = graph.op("Conv", x, kernel, strides=[2, 2], pads=[1] * 4)
            x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
            weight = graph.weight(f"{stem}.layer{number}.norm.weight", (outputs,))
            x = graph.op(
                "Relu", graph.op("LayerNormalization", x, weight, epsilon=self.rms_norm_eps)
            )
            every_other = (graph.ints([bound]) for bound in (0, 2**31, 1, 2))
            is_real = graph.op("Slice", is_real, *every_other)
        x = graph.op("Reshape", x, graph.ints([0, 0, -1]))
        x = graph.linear(x, f"{stem}.input_proj_linear", bins // 4 * channels[1], width)

        conformer = ConformerWriter(graph, self._conformer(), is_real)
        for layer in graph.package.checkpoint.layers(f"{_TOWER}.layers", self.num_hidden_layers):
            x = conformer.layer(x, layer)
        graph.scope = _TOWER
        x = graph.op("GatherND", x, graph.op("Transpose", graph.op("NonZero", is_real)))
        return graph.linear(x, f"{_TOWER}.output_proj", width, self.output_proj_dims)
