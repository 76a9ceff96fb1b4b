"""SigLIP: a tower for square pictures of one size, with learned positions."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, ActivationName, Dense
from greenroom.pipeline.convert.blocks.norms import LayerNorm
from greenroom.pipeline.convert.blocks.products import products
from greenroom.pipeline.convert.blocks.stack import Layer, Norms
from greenroom.pipeline.convert.blocks.towers.tower import Tower
from greenroom.pipeline.convert.config import Config, LayerCount
from greenroom.pipeline.convert.writer import GraphWriter


class Siglip(Config):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the vision model's num_attention_heads does not divide its width")
        return self

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size

    def write(self, graph: GraphWriter, prefix: str) -> str:
        """From `pixel_values` to [tiles, patches, width]."""
        width, patch, side = self.hidden_size, self.patch_size, self.image_size
        pixels, stem = (
            graph.input("pixel_values", "f4", ("tiles", 3, side, side)),
            f"{prefix}.embeddings",
        )
        outer, graph.scope = graph.scope, stem
        kernel = graph.weight(f"{stem}.patch_embedding.weight", (width, 3, patch, patch))
        bias = graph.weight(f"{stem}.patch_embedding.bias", (width,))
        x = graph.op("Conv", pixels, kernel, bias, strides=[patch, patch])
        x = graph.op(
            "Transpose", graph.op("Reshape", x, graph.ints([0, width, -1])), perm=[0, 2, 1]
        )
        places = graph.weight(f"{stem}.position_embedding.weight", (self.patches_across**2, width))
        x = graph.op("Add", x, places)
        graph.scope = outer

        layers = [self._layer()] * self.num_hidden_layers
        x = Tower(graph, width).write(x, f"{prefix}.encoder.layers", layers)[-1]
        return graph.layer_norm(x, f"{prefix}.post_layernorm", width, self.layer_norm_eps)

    def _layer(self) -> Layer:
        heads, epsilon = self.num_attention_heads, self.layer_norm_eps
        *qkv, out = products("self_attn.{}_proj", *"qkv", "out", has_bias=True)
        up, down = products("mlp.fc{}", *"12", has_bias=True)
        return Layer(
            Norms(LayerNorm("layer_norm1", epsilon), LayerNorm("layer_norm2", epsilon)),
            Attention(heads, heads, self.hidden_size // heads, qkv, out),
            Dense(self.intermediate_size, ACTIVATIONS[self.hidden_act], up, down),
        )
