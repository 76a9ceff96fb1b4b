"""Products whose input and output may be held within bounds that the checkpoint has learned."""

from dataclasses import dataclass

from greenroom.pipeline.convert.blocks.products import Product
from greenroom.pipeline.convert.blocks.stack import Stack
from greenroom.pipeline.convert.writer import Edit, GraphWriter


def clippable_linear(
    is_clipped: bool,
    graph: GraphWriter,
    x: str,
    module: str,
    inputs: int,
    outputs: int,
    **edits: Edit,
) -> str:
    def clip(y: str, side: str) -> str:
        bounds = (graph.weight(f"{module}.{side}_{end}", ()) for end in ("min", "max"))
        return graph.op("Clip", y, *bounds) if is_clipped else y

    x = clip(x, "input")
    y = graph.linear(x, f"{module}.linear", inputs, outputs, bias=False, part="", **edits)
    return clip(y, "output")


@dataclass(frozen=True, kw_only=True)
class Clippable(Product):
    is_clipped: bool

    def write(self, stack: Stack, x: str, inputs: int, outputs: int, **edits: Edit) -> str:
        module = f"{stack.layer}.{self.name}"
        return clippable_linear(self.is_clipped, stack.graph, x, module, inputs, outputs, **edits)
