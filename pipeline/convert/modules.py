"""Where a checkpoint's linear modules are in the decoder that was converted from it.

The graph's weights keep their modules' names. How each was cut or padded is not stored, so the
family writes its layers once more, without any tensors, and is watched.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert import read_recipe
from greenroom.pipeline.convert.blocks.models.language import LanguageModel, own_name
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.writer import PRODUCER, Edit, GraphWriter, PackageWriter
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.files import is_file
from greenroom.pipeline.package.graph import Graph, attributes


@dataclass(frozen=True)
class Site:
    """A product of the graph. A fused module has one for each of its parts."""

    result: str  # the graph's tensor
    inputs: int  # these two are the whole module's
    outputs: int
    edit_inputs: Edit = np.asarray  # from the module's to the product's, on the last axis
    edit_outputs: Edit = np.asarray


def linear_modules(graph: Graph) -> dict[str, list[Site]]:
    """By `own_name`. A mixture's experts are not among them."""
    if graph.model.producer_name != PRODUCER:
        raise ModelError("its base is an ONNX export; give the checkpoint, to be converted")
    edited, modules = _survey(graph.path.parent), defaultdict(list)
    writers = {name: node for node in graph.model.graph.node for name in node.output}
    for node in (*graph.nodes("MatMul"), *graph.nodes("MatMulNBits")):
        weight, is_transposed = _stored(node.input[1], writers)
        module, is_weight, part = own_name(weight).removesuffix(" codes").partition(".weight")
        if not is_weight or weight not in graph.initializers:
            continue
        site = edited.get((module, part)) or _as_it_is(node, graph, weight, is_transposed)
        if (before := writers.get(node.input[0])) and node.op_type == "MatMulNBits":
            if before.op_type == "Gather" and before.input[1].startswith("columns"):
                order = graph.array(graph.initializers[before.input[1]])
                site = replace(site, edit_inputs=partial(_reordered, site.edit_inputs, order))
        is_tied_head = module == "embed_tokens"
        modules["lm_head" if is_tied_head else module].append(replace(site, result=node.output[0]))
    return dict(modules)


def stored_weight(graph: Graph, name: str) -> Array | None:
    """A checkpoint's table of tokens or head, by `own_name`, as it had them."""
    weights = {own_name(each): tensor for each, tensor in graph.initializers.items()}
    table, head = (weights.get(f"{module}.weight") for module in ("embed_tokens", "lm_head"))
    if name == "lm_head.weight" and head:
        return graph.array(head).T
    is_table = name in ("embed_tokens.weight", "lm_head.weight")  # a tied head is the table too
    return graph.array(table) if table and is_table else None


def _stored(name: str, writers: Mapping[str, onnx.NodeProto]) -> tuple[str, bool]:
    """The tensor that a weight is widened from, and whether it is transposed on the way."""
    is_transposed = False
    while (node := writers.get(name)) and node.op_type in ("Cast", "Transpose", "DequantizeLinear"):
        name, is_transposed = node.input[0], is_transposed or node.op_type == "Transpose"
    return name, is_transposed


def _as_it_is(node: onnx.NodeProto, graph: Graph, weight: str, is_transposed: bool) -> Site:
    if node.op_type == "MatMulNBits":
        return Site(node.output[0], attributes(node)["K"], attributes(node)["N"])
    inputs, outputs = graph.initializers[weight].dims[:: -1 if is_transposed else 1]
    return Site(node.output[0], inputs, outputs)


def _reordered(edit: Edit, order: Array, array: Array) -> Array:
    """For a product that takes its inputs in this order. One that comes again is padding."""
    is_first = np.isin(np.arange(len(order)), np.unique(order, return_index=True)[1])
    return np.where(is_first, edit(array)[..., order], 0)


def _survey(package: Path) -> dict[tuple[str, str], Site]:
    """By module and part. Early packages have no config, so only their whole weights are known."""
    if not is_file(package / "config.json"):
        return {}
    model = read_recipe(package, str(package)).model
    language = getattr(model, "language", model)  # alone, or beside encoders
    assert isinstance(language, LanguageModel)
    watcher = _Watcher(PackageWriter(_NoTensors(), package, print))
    language.write_trunk(watcher, embeds_tokens=False)
    return watcher.sites


class _NoTensors(Checkpoint):
    def __init__(self) -> None:
        self.shards = frozenset()  # type: ignore[assignment]
        self._scheme, self._aliases = None, {}


class _Watcher(GraphWriter):
    """It reads and stores nothing."""

    def __init__(self, package: PackageWriter) -> None:
        super().__init__(package)
        self.sites: dict[tuple[str, str], Site] = {}

    def linear(
        self,
        x: str,
        layer: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        part: str = "",
        **edits: Edit,
    ) -> str:
        self.sites[own_name(layer), part] = Site("", inputs, outputs, **edits)
        return layer + part

    def constant(self, name: str, array: Array) -> str:
        return name

    def stored(
        self, name: str, shape: tuple[int, ...], edit: Edit = np.asarray, part: str = ""
    ) -> str:
        return name

    def stacked(self, name: str, count: int, read: Callable[[int], Array]) -> str:
        return name
