"""The names of a graph's constants, by which targets cache and share weights."""

from collections.abc import Hashable

from greenroom.pipeline.package.graph import Graph


def qualified(graph: Graph, name: str) -> str:
    """Two graphs of a package may use one name for different tensors."""
    return "/".join((*graph.path.parts[-2:], name))


def borrowed_names(graph: Graph, lender: Graph) -> dict[str, str]:
    """For each constant that the other graph has too, its name there."""
    theirs = {origin: qualified(lender, name) for name, origin in _origins(lender).items()}
    return {name: theirs[origin] for name, origin in _origins(graph).items() if origin in theirs}


def _origins(graph: Graph) -> dict[str, Hashable]:
    """Where each constant is stored, or how it is computed from such."""
    origins: dict[str, Hashable] = {
        name: (graph.path.parent, tensor.SerializeToString())
        for name, tensor in graph.initializers.items()
    }
    for node in graph.model.graph.node:
        if all(name in origins for name in node.input):
            settings = (attribute.SerializeToString() for attribute in node.attribute)
            recipe = node.domain, node.op_type, *settings, *map(origins.get, node.input)
            origins |= {name: (recipe, number) for number, name in enumerate(node.output) if name}
    return origins
