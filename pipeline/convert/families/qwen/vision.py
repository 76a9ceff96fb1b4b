"""What the towers of Qwen2-VL to Qwen3.5 share: all pictures and frames of a call in one row."""

from abc import abstractmethod
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from greenroom.pipeline.convert.blocks.attention import Attention
from greenroom.pipeline.convert.blocks.ffn import ACTIVATIONS, Dense
from greenroom.pipeline.convert.blocks.norms import LayerNorm, Norm
from greenroom.pipeline.convert.blocks.products import Product, fused
from greenroom.pipeline.convert.blocks.stack import Layer, Norms
from greenroom.pipeline.convert.blocks.towers.axial import AxialConfig
from greenroom.pipeline.convert.blocks.towers.patches import Patches
from greenroom.pipeline.convert.blocks.towers.tower import Tower, key_mask
from greenroom.pipeline.convert.config import LayerCount
from greenroom.pipeline.convert.writer import GraphWriter
from greenroom.pipeline.package.settings import spelled

_PREFIXES = ("model.visual", "visual")
_EPSILON = 1e-6


class QwenVision(AxialConfig):
    norm_kind: ClassVar[type[Norm]] = LayerNorm
    merger_names: ClassVar[tuple[str, str, str]] = ("ln_q", "mlp.0", "mlp.2")

    width: PositiveInt
    out_width: PositiveInt = spelled(3584, "out_hidden_size")
    depth: LayerCount = 32
    num_heads: PositiveInt = spelled(16, "num_attention_heads", "num_heads")
    in_channels: Literal[3] = 3
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (4 * self.num_heads):
            raise ValueError("the vision model's heads cannot be rotated in pairs on two axes")
        return self

    @property
    def joined_width(self) -> int:
        """Of the patches of one token, side by side."""
        return self.width * self.spatial_merge_size**2

    @abstractmethod
    def ffn(self) -> Dense: ...

    def window(self, layer: int) -> int | None:
        """Its side, in tokens."""
        return None

    def placed(self, graph: GraphWriter, prefix: str, x: str, patches: Patches) -> str:
        """The embedded patches, with any bias and learned positions."""
        return x

    def features(self, graph: GraphWriter, prefix: str, results: list[str]) -> str:
        """[tokens, columns], from each layer's result."""
        return self.merge(graph, f"{prefix}.merger", results[-1], self.width)

    def write(self, graph: GraphWriter) -> str:
        prefix = graph.scope = graph.package.checkpoint.find(_PREFIXES)
        x = self._embed(graph, f"{prefix}.patch_embed.proj")
        grids = graph.input("image_grid_thw", np.int64, ("images", 3))
        windows = dict.fromkeys(map(self.window, range(self.depth)))
        side = next(filter(None, windows), None)
        patches = Patches(graph, grids, self.spatial_merge_size, side)
        x = self.placed(graph, prefix, patches.into_windows(x) if side else x, patches)

        def as_item(value: str) -> str:
            return graph.op("Unsqueeze", value, graph.ints([0]))

        rotation = self.rope.rotation(self.width // self.num_heads // 2, context=1)
        angles = as_item(patches.angles(np.array(rotation.frequencies)))
        spans = {window: patches.window if window else patches.frame for window in windows}
        masks = {w: key_mask(graph, *(as_item(end.name) for end in s)) for w, s in spans.items()}
        tower = Tower(graph, self.width, [graph.op(w, angles) for w in ("Cos", "Sin")], masks)
        layers = list(map(self._layer, range(self.depth)))
        features = self.features(graph, prefix, tower.write(as_item(x), f"{prefix}.blocks", layers))
        return patches.out_of_windows(features) if side else features

    def merge(self, graph: GraphWriter, name: str, x: str, normed: int) -> str:
        """A square of patches becomes a token. Its norm goes over `normed` columns at a time."""
        norm, up, down = self.merger_names
        joined, graph.scope = self.joined_width, name
        x = graph.op("Reshape", x, graph.ints([-1, normed]))
        x = self.norm_kind(norm, _EPSILON).write(graph, x, name, normed)
        x = graph.op("Reshape", x, graph.ints([-1, joined]))
        x = ACTIVATIONS["gelu"](graph, graph.linear(x, f"{name}.{up}", joined, joined))
        return graph.linear(x, f"{name}.{down}", joined, self.out_width)

    def _embed(self, graph: GraphWriter, name: str) -> str:
        """The convolution's steps do not overlap, so it is a product."""
        patch = (3, self.temporal_patch_size, self.patch_size, self.patch_size)
        pixels = graph.input("pixel_values", np.float32, ("patches", int(np.prod(patch))))
        shape = (self.width, *patch)
        kernel = graph.weight(f"{name}.weight", shape, lambda w: w.reshape(self.width, -1).T)
        return graph.op("MatMul", pixels, kernel)

    def _layer(self, number: int) -> Layer:
        heads, out = self.num_heads, Product("attn.proj", has_bias=True)
        qkv = fused("attn.qkv", [self.width] * 3, has_bias=True)
        return Layer(
            Norms(self.norm_kind("norm1", _EPSILON), self.norm_kind("norm2", _EPSILON)),
            Attention(heads, heads, self.width // heads, qkv, out, window=self.window(number)),
            self.ffn(),
        )
