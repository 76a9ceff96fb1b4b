"""A checkpoint's linear layers, whole or fused with their neighbours."""

from dataclasses import dataclass

import numpy as np

from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import Edit


@dataclass(frozen=True)
class Product:
    """torch.nn.Linear."""

    name: str
    has_bias: bool = False

    def write(self, stack: Stack, x: str, inputs: int, outputs: int, **edits: Edit) -> str:
        """`edits` are those of `GraphWriter.linear`."""
        layer = f"{stack.layer}.{self.name}"
        return stack.graph.linear(x, layer, inputs, outputs, bias=self.has_bias, part="", **edits)


@dataclass(frozen=True, kw_only=True)
class _Part(Product):
    start: int
    total: int
    groups: int

    def write(self, stack: Stack, x: str, inputs: int, outputs: int, **edits: Edit) -> str:
        in_groups = np.arange(self.total).reshape(self.groups, -1)
        columns = in_groups[:, self.start // self.groups :][:, : outputs // self.groups].ravel()
        then = edits.pop("edit_outputs", np.asarray)
        return stack.graph.linear(
            x,
            f"{stack.layer}.{self.name}",
            inputs,
            self.total,
            bias=self.has_bias,
            part=f" from {self.start}",
            edit_outputs=lambda array: then(array[..., columns]),
            **edits,
        )


def fused(
    name: str, widths: list[int], *, has_bias: bool = False, groups: int = 1
) -> list[Product]:
    """The products that one layer gives side by side, or side by side within each of `groups`."""
    return [
        _Part(name, has_bias, start=sum(widths[:n]), total=sum(widths), groups=groups)
        for n in range(len(widths))
    ]


def products(pattern: str, *names: str, has_bias: bool = False) -> list[Product]:
    """`products("mlp.{}_proj", "up", "down")`"""
    return [Product(pattern.format(name), has_bias) for name in names]
