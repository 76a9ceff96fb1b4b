"""Gemma 3n's ear: two convolutions that normalise by all frames so far, then a conformer."""

import math
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.towers.conformer import (
    Conformer,
    ConformerNames,
    ConformerWriter,
    timing_signals,
)
from greenroom.pipeline.convert.config import Config, LayerCount
from greenroom.pipeline.convert.writer import GraphWriter

_NAMES = ConformerNames(
    feed_forwards=("ffw_layer_start", "ffw_layer_end"),
    attention="attention.attn",
    attention_norms=("attention.pre_attn_norm", "attention.post_norm"),
    attention_output="attention.post",
    position_projection="attention.attn.relative_position_embedding.pos_proj",
    last_norm="norm",
)

Pair = tuple[PositiveInt, PositiveInt]


class Ear(Config):
    """`conf_attention_chunk_size` says only how transformers cuts the work."""

    input_feat_size: PositiveInt = 128
    hidden_size: PositiveInt = 1536
    rms_norm_eps: float = 1e-6
    gradient_clipping: PositiveFloat = 1e10
    conf_attention_context_left: int = Field(default=13, ge=0, le=1024)
    conf_attention_context_right: int = Field(default=0, ge=0, le=1024)
    conf_attention_logit_cap: PositiveFloat = 50
    conf_num_attention_heads: PositiveInt = 8
    conf_num_hidden_layers: LayerCount = 12
    conf_conv_kernel_size: PositiveInt = 5
    conf_reduction_factor: PositiveInt = 4
    conf_residual_weight: float = 0.5
    sscp_conv_channel_size: Pair = (128, 32)
    sscp_conv_group_norm_eps: float = 1e-3
    sscp_conv_kernel_size: tuple[Pair, Pair] = ((3, 3), (3, 3))  # in frames and in bins
    sscp_conv_stride_size: tuple[Pair, Pair] = ((2, 2), (2, 2))

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.hidden_size % math.lcm(2, self.conf_num_attention_heads):
            raise ValueError("hidden_size must be even, and fit conf_num_attention_heads")
        return self

    def write(self, graph: GraphWriter, prefix: str) -> tuple[str, str]:
        """All of the graph: [sounds, tokens, hidden_size], and which tokens are not padding."""
        x = graph.input("input_features", np.float32, ("sounds", "frames", self.input_feat_size))
        is_real = graph.input("input_features_mask", bool, ("sounds", "frames"))
        graph.scope = f"{prefix}.subsample_conv_projection"
        x = self._subsample(graph, x)
        is_real = _every(graph, is_real, math.prod(step for step, _ in self.sscp_conv_stride_size))

        conformer = ConformerWriter(graph, self._conformer(), is_real)
        count = self.conf_num_hidden_layers
        for layer in graph.package.checkpoint.layers(f"{prefix}.conformer", count):
            x = conformer.layer(x, layer)
        x, is_real = (_every(graph, y, self.conf_reduction_factor) for y in (x, is_real))
        return x, is_real

    def _conformer(self) -> Conformer:
        behind = max(self.conf_attention_context_left, 1)  # it counts the frame itself
        distances = range(-self.conf_attention_context_right, behind)
        return Conformer(
            _NAMES,
            GraphWriter.linear,
            self.hidden_size,
            self.conf_num_attention_heads,
            distances,
            signals=timing_signals(distances, self.hidden_size),
            logit_cap=self.conf_attention_logit_cap,
            kernel_size=self.conf_conv_kernel_size,
            convolution_epsilon=self.rms_norm_eps,
            residual_weight=self.conf_residual_weight,
            largest_value=self.gradient_clipping,
        )

    def _subsample(self, graph: GraphWriter, x: str) -> str:
        x, inputs, bins = graph.op("Unsqueeze", x, graph.ints([1])), 1, self.input_feat_size
        for number, outputs in enumerate(self.sscp_conv_channel_size):
            block = f"{graph.scope}.conv_{number}"
            kernel, strides = self.sscp_conv_kernel_size[number], self.sscp_conv_stride_size[number]
            weight = graph.weight(f"{block}.conv.weight", (outputs, inputs, *kernel))
            x = graph.op("Conv", x, weight, strides=strides, pads=[0, 1, kernel[0] - 1, 1])
            gains = graph.weight(f"{block}.norm.weight", (outputs,), lambda w: w[:, None, None])
            x = graph.op("Relu", graph.op("Mul", self._normalised_so_far(graph, x), gains))
            inputs, bins = outputs, (bins + 2 - kernel[1]) // strides[1] + 1
        x = graph.op("Reshape", graph.op("Transpose", x, perm=[0, 2, 3, 1]), graph.ints([0, 0, -1]))
        return graph.linear(x, f"{graph.scope}.input_proj_linear", bins * inputs, self.hidden_size)

    def _normalised_so_far(self, graph: GraphWriter, x: str) -> str:
        """Of [sounds, channels, frames, bins]. A frame's squares keep the mean it had."""
        op, frames = graph.op, graph.ints(2)

        def mean_so_far(y: str) -> str:
            means = op("ReduceMean", y, graph.ints([1, 3]))
            ones = op("Expand", graph.number(1), op("Shape", means))
            return op("Div", op("CumSum", means, frames), op("CumSum", ones, frames))

        x = op("Sub", x, mean_so_far(x))
        variance = mean_so_far(op("Mul", x, x))
        epsilon = graph.number(self.sscp_conv_group_norm_eps)
        return op("Div", x, op("Sqrt", op("Add", variance, epsilon)))


def _every(graph: GraphWriter, x: str, step: int) -> str:
    """Every so many frames, from the first."""
    return graph.op("Slice", x, *(graph.ints([bound]) for bound in (0, 2**31, 1, step)))
