"""Products whose input and output are held within bounds that the checkpoint has learned."""

from collections.abc import Callable

from greenroom.pipeline.convert.writer import GraphWriter

# Writes a module's product: from the graph, the input, the module's name and the two widths.
# `GraphWriter.linear` is the plain one.
Product = Callable[[GraphWriter, str, str, int, int], str]


def clippable(is_clipped: bool) -> Product:
    def product(graph: GraphWriter, x: str, module: str, inputs: int, outputs: int) -> str:
        def clip(y: str, side: str) -> str:
            bounds = (graph.weight(f"{module}.{side}_{end}", ()) for end in ("min", "max"))
            return graph.op("Clip", y, *bounds) if is_clipped else y

        return clip(graph.linear(clip(x, "input"), f"{module}.linear", inputs, outputs), "output")

    return product
