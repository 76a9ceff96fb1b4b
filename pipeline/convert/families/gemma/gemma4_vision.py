"""Gemma 4's eye: a transformer over patches that know their column and row, pooled in squares."""

from operator import itemgetter
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, Dense
from greenroom.pipeline.convert.blocks.heads import Heads
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.rope import Rotation
from greenroom.pipeline.convert.blocks.stack import Layer, Norms
from greenroom.pipeline.convert.blocks.towers.axial import AxialConfig
from greenroom.pipeline.convert.blocks.towers.clipping import Clippable
from greenroom.pipeline.convert.blocks.towers.integers import Integers
from greenroom.pipeline.convert.blocks.towers.tower import Tower, key_mask
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.writer import GraphWriter

_TOWER = "model.vision_tower"


class _AxialHeads(Heads):
    """Each half of a head turns within itself, by one axis. With the two middle quarters swapped,
    one ordinary rotation does both."""

    def pad(self, array: Array) -> Array:
        return array.reshape(-1, 2, 2, self.size // 4).swapaxes(1, 2).reshape(array.shape)


class _AxialTower(Tower):
    def padded(self, heads: Heads) -> Heads:
        return _AxialHeads(heads.count, heads.size)


class Vision(AxialConfig):
    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 100}

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: LayerCount = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: int = Field(64, ge=4, multiple_of=4)
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        return self

    @property
    def width(self) -> int:
        return self.hidden_size

    def write(self, graph: GraphWriter) -> str:
        """To [tokens, width]. A picture's spare patches come last, and have the position -1."""
        axes = "images", "patches"
        pixels = graph.input("pixel_values", np.float32, (*axes, 3 * self.patch_size**2))
        places = Integers(graph, graph.input("image_position_ids", np.int64, (*axes, 2)))
        is_real = (places.op("Gather", 0, axis=2) + 1).op("Min", 1)
        counts = is_real.op("ReduceSum", [1])
        # What is spare in all the pictures is not worth computing.
        needed = graph.ints([0]), counts.op("ReduceMax", [0], keepdims=0).name, graph.ints([1])
        pixels = graph.op("Slice", pixels, *needed)
        places, is_real = (
            Integers(graph, graph.op("Slice", each.name, *needed)) for each in (places, is_real)
        )
        places = places.op("Clip", 0)

        x = self._embed(graph, pixels, places)
        first = is_real * 0
        mask = key_mask(graph, first.name, (first + counts - 1).name)
        tower = _AxialTower(graph, self.width, self._waves(graph, places), {None: mask})
        x = tower.write(x, f"{_TOWER}.encoder.layers", [self._layer()] * self.num_hidden_layers)[-1]

        x = self._pool(graph, x, places, is_real, counts)
        if self.standardize:
            x = graph.op("Sub", x, graph.weight(f"{_TOWER}.std_bias", (self.width,)))
            x = graph.op("Mul", x, graph.weight(f"{_TOWER}.std_scale", (self.width,)))
        return x

    def _embed(self, graph: GraphWriter, pixels: str, places: Integers) -> str:
        stem, shape = f"{_TOWER}.patch_embedder", (2, self.position_embedding_size, self.width)
        x = graph.op("Mul", graph.op("Sub", pixels, graph.number(0.5)), graph.number(2))
        x = graph.linear(x, f"{stem}.input_proj", 3 * self.patch_size**2, self.width, bias=False)
        name = f"{stem}.position_embedding_table"
        for axis in range(2):
            table = graph.stored(name, shape, itemgetter(axis), f"[{axis}]")
            found = graph.op("Gather", table, places.op("Gather", axis, axis=2).name)
            x = graph.op("Add", x, graph.widen(found))
        return x

    def _waves(self, graph: GraphWriter, places: Integers) -> list[str]:
        half = self.rope.rotation(self.head_dim // 2, context=1)
        by_pair = places.op("Gather", np.repeat([0, 1], self.head_dim // 4).tolist(), axis=2)
        return Rotation(half.frequencies * 2).write_waves(graph, graph.widen(by_pair.name))

    def _layer(self) -> Layer:
        def norm(name: str | None) -> Norm:
            return Norm(name, self.rms_norm_eps)

        def products(module: str, *names: str) -> list[Clippable]:
            is_clipped = self.use_clipped_linears
            return [Clippable(f"{module}.{name}_proj", is_clipped=is_clipped) for name in names]

        *qkv, out = products("self_attn", *"qkvo")
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        q_norm, k_norm = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        around = "input", "pre_feedforward", "post_attention", "post_feedforward"
        activation = ACTIVATIONS[self.hidden_activation]
        return Layer(
            Norms(*(norm(f"{name}_layernorm") for name in around)),
            Attention(*heads, qkv, out, scale=1.0, q_norm=q_norm, k_norm=k_norm, v_norm=norm(None)),
            Dense(self.intermediate_size, activation, *products("mlp", "up", "down", "gate")),
        )

    def _pool(
        self, graph: GraphWriter, x: str, places: Integers, is_real: Integers, counts: Integers
    ) -> str:
        """The mean of each square of patches, row by row, times the root of the width."""
        side = self.pooling_kernel_size
        column, row = (places.op("Gather", axis, axis=2) for axis in range(2))
        across = (column.op("ReduceMax", [1]) + 1) // side
        square = (row // side * across + column // side + 1) * is_real - 1
        tokens = counts // side**2
        each = Integers(graph, graph.ints(0)).op("Range", tokens.op("ReduceMax", keepdims=0), 1)
        members = each.op("Unsqueeze", [1]).op("Equal", square.op("Unsqueeze", [1]))
        sums = graph.op("MatMul", graph.widen(members.name), x)
        kept = each.op("Less", tokens).op("NonZero").op("Transpose")
        sums = graph.op("GatherND", sums, kept.name)
        return graph.op("Mul", sums, graph.number(self.width**0.5 / side**2))
