"""Pixtral: a tower for one picture of any size, which rotates by each patch's row and column."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, gated
from greenroom.pipeline.convert.blocks.norms import Norm
from greenroom.pipeline.convert.blocks.products import products
from greenroom.pipeline.convert.blocks.rope import Rotation
from greenroom.pipeline.convert.blocks.stack import Layer, Norms
from greenroom.pipeline.convert.blocks.towers.axial import AxialConfig
from greenroom.pipeline.convert.blocks.towers.tower import Tower
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.writer import GraphWriter

_EPSILON = 1e-5


class Pixtral(AxialConfig):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: LayerCount = 24
    num_attention_heads: PositiveInt = 16
    head_dim: PositiveInt | None = None
    num_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    hidden_act: ActivationName = "gelu"

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("the vision model's num_attention_heads leaves no heads of even size")
        if self.head_dim not in (None, self._head_size):
            raise ValueError("the vision model's head_dim is not its width over its heads")
        return self

    @property
    def _head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def write(self, graph: GraphWriter, prefix: str) -> tuple[list[str], str]:
        """Each layer's input and the last one's result, as [1, patches, width], line by line.

        Also how many patches a line has, as int64 [1].
        """
        width, patch, op = self.hidden_size, self.patch_size, graph.op
        pixels = graph.input("pixel_values", "f4", (1, 3, "height", "width"))
        kernel = graph.weight(f"{prefix}.patch_conv.weight", (width, 3, patch, patch))
        grid = op("Conv", pixels, kernel, strides=[patch, patch])
        across = op("Shape", grid, start=3)
        x = op("Transpose", op("Reshape", grid, graph.ints([1, width, -1])), perm=[0, 2, 1])
        waves = self._waves(graph, op("Gather", op("Shape", x), graph.ints(1)), across)
        x = Norm("ln_pre", _EPSILON).write(graph, x, prefix, width)
        layers = [self._layer()] * self.num_hidden_layers
        results = Tower(graph, width, waves).write(x, f"{prefix}.transformer.layers", layers)
        return [x, *results], across

    def _waves(self, graph: GraphWriter, patches: str, across: str) -> list[str]:
        """Every other frequency follows the row, and the rest the column."""
        op, ints = graph.op, graph.ints
        plain = self.rope.rotation(self._head_size, context=1).frequencies
        by_row, by_column = plain[::2], plain[1::2]
        number = op("Reshape", op("Range", ints(0), patches, ints(1)), ints([1, -1, 1]))
        place = op("Concat", op("Div", number, across), op("Mod", number, across), axis=2)
        axes = ints([0] * len(by_row) + [1] * len(by_column))
        positions = op("Gather", graph.widen(place), axes, axis=2)
        return Rotation(by_row + by_column).write_waves(graph, positions)

    def _layer(self) -> Layer:
        heads = self.num_attention_heads
        *qkv, out = products("attention.{}_proj", *"qkvo")
        return Layer(
            Norms(Norm("attention_norm", _EPSILON), Norm("ffn_norm", _EPSILON)),
            Attention(heads, heads, self._head_size, qkv, out),
            gated("feed_forward", self.intermediate_size, ACTIVATIONS[self.hidden_act]),
        )
