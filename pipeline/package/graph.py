"""One ONNX file: its ports, and its weights without reading them."""

import copy
import math
import operator
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import message, text_format

from greenroom.kernels.arrays import Array
from greenroom.kernels.cpu.memory import mapped_source
from greenroom.pipeline.errors import ModelError, one_line
from greenroom.pipeline.files import file_within, read_text


@dataclass(frozen=True)
class Port:
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None  # None for a symbolic axis, or for an unknown rank

    def admits(self, shape: tuple[int | None, ...] | None) -> bool:
        if self.shape is None or shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            None in (ours, theirs) or ours == theirs
            for ours, theirs in zip(self.shape, shape, strict=True)
        )

    def accepts(self, source: "Port") -> bool:
        return self.dtype == source.dtype and self.admits(source.shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def window_of(attention: dict[str, Any]) -> int | None:
    size = operator.index(attention.get("local_window_size", -1))
    return size if size > 0 else None


class Graph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._locations: dict[str, Path] = {}
        self._mapped: dict[Path, Array] = {}
        try:
            if self.is_text:
                self.model = text_format.Parse(read_text(path), onnx.ModelProto())
            else:
                self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except (OSError, message.DecodeError, text_format.ParseError) as error:
            raise ModelError(f"{path} is not an ONNX graph: {one_line(error)}") from error
        if not self.model.graph.output:
            raise ModelError(f"{path} is not an ONNX graph: it has no outputs")

    def with_model(self, model: onnx.ModelProto) -> "Graph":
        """Another graph over this one's weight files."""
        other = object.__new__(Graph)
        other.path, other.model = self.path, model
        other._locations, other._mapped = self._locations, self._mapped
        return other

    @property
    def is_text(self) -> bool:
        return self.path.suffix == ".textproto"

    @cached_property
    def initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self.model.graph.initializer}

    @cached_property
    def inputs(self) -> dict[str, Port]:
        values = self.model.graph.input
        return {v.name: self._port(v) for v in values if v.name not in self.initializers}

    @cached_property
    def outputs(self) -> dict[str, Port]:
        return {value.name: self._port(value) for value in self.model.graph.output}

    def nodes(self, op_type: str) -> list[onnx.NodeProto]:
        return [node for node in self.model.graph.node if node.op_type == op_type]

    def all_nodes(self) -> Iterator[onnx.NodeProto]:
        """In running order, with those of branches and loop bodies."""
        return _nodes(self.model.graph.node)

    def behind(
        self, wanted: Iterable[str], given: Collection[str]
    ) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes that compute `wanted` from `given`, and the tensors that they need."""
        needed, nodes = set(wanted), []
        for node in reversed(self.model.graph.node):
            if any(name in needed and name not in given for name in node.output):
                needed.update(name for inner in _nodes([node]) for name in inner.input if name)
                nodes.append(node)
        return nodes[::-1], needed

    def derived_from(self, sources: Iterable[str]) -> set[str]:
        """These tensors, and all that depend on them."""
        derived = set(filter(None, sources))
        for node in self.model.graph.node:
            if any(name in derived for inner in _nodes([node]) for name in inner.input):
                derived.update(filter(None, node.output))
        return derived

    def axis_name(self, port: str, axis: int) -> str | None:
        """The symbol of one of a port's axes, if it has one."""
        for value in (*self.model.graph.input, *self.model.graph.output):
            axes = value.type.tensor_type.shape.dim
            if value.name == port and -len(axes) <= axis < len(axes):
                return axes[axis].dim_param or None
        return None

    def windows(self) -> list[int | None]:
        """The window of each layer that states its attention as one node."""
        try:
            return [window_of(attributes(node)) for node in self.nodes("GroupQueryAttention")]
        except TypeError:
            raise ModelError(f"{self.path}: a local_window_size is not an integer") from None

    def files(self) -> list[Path]:
        """The graph and its weight files, after checking that each holds all that it should."""
        sizes = {self.path: 0}
        for path, offset, length in map(self._locate, _external_tensors(self.model)):
            sizes[path] = max(sizes.get(path, 0), offset + length)
        for path, needed in sizes.items():
            if (size := path.stat().st_size) < needed:
                raise ModelError(f"{path} is truncated: it has {size:,} bytes of {needed:,}")
        return list(sizes)

    def weight_bytes(self, *, most_bits: int | None = None) -> int:
        """As they are stored, or with at most so many bits for each number."""
        total = 0
        for tensor in _tensors(self.model):
            bits = 8 * self._dtype(tensor.data_type, tensor.name).itemsize
            is_packed = tensor.data_type == onnx.TensorProto.UINT8
            total += math.prod(tensor.dims) * (bits if is_packed else min(bits, most_bits or bits))
        return total // 8

    @property
    def has_links(self) -> bool:
        """Whether it has weight files, and it or one of them really lies elsewhere."""
        files, folder = self.files(), self.path.parent.resolve()
        return len(files) > 1 and not all(f.resolve().is_relative_to(folder) for f in files)

    def without_links(self) -> tuple[bytes, Path]:
        """The graph, naming its weight files by their real paths below the returned folder.

        ONNX Runtime follows no link that leaves the graph's folder, as Hugging Face's cache has.
        """
        if not self.has_links:
            return self.model.SerializeToString(), self.path.parent
        real = {path: path.resolve() for path in self.files()[1:]}
        folder = Path(os.path.commonpath([path.parent for path in real.values()]))
        model = copy.deepcopy(self.model)
        for tensor in _external_tensors(model):
            path, _, _ = self._locate(tensor)
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(real[path].relative_to(folder))
        return model.SerializeToString(), folder

    def array(self, tensor: onnx.TensorProto) -> Array:
        """A tensor's value. One in a weight file is mapped, not read."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        path, offset, length = self._locate(tensor)
        if path not in self._mapped:
            self._mapped[path] = mapped_source(path)
        data = self._mapped[path][offset : offset + length]
        return data.view(self._dtype(tensor.data_type, tensor.name)).reshape(tuple(tensor.dims))

    def _locate(self, tensor: onnx.TensorProto) -> tuple[Path, int, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        size = math.prod(tensor.dims) * self._dtype(tensor.data_type, tensor.name).itemsize
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdecimal() and length.isdecimal()):
            raise ModelError(f"{self.path}: {tensor.name} has no valid place in its weight file")
        location = entries.get("location", "")
        if location not in self._locations:
            self._locations[location] = file_within(self.path.parent, location)
        return self._locations[location], int(offset), int(length)

    def _dtype(self, code: int, name: str) -> np.dtype[Any]:
        try:
            return onnx.helper.tensor_dtype_to_np_dtype(code)
        except KeyError:
            raise ModelError(f"{self.path}: {name} is not a tensor of a known type") from None

    def _port(self, value: onnx.ValueInfoProto) -> Port:
        if not isinstance(value.name, str):  # protobuf gives bytes for what is not UTF-8
            raise ModelError(f"{self.path}: a port's name is not text")
        tensor = value.type.tensor_type
        shape = tuple(d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim)
        dtype = self._dtype(tensor.elem_type, value.name)
        return Port(dtype, shape if tensor.HasField("shape") else None)


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from _nodes(attribute.g.node)
        yield node


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (t for t in _tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """From every place where one can name a file."""
    bodies = (model.graph.node, *(function.node for function in model.functions))
    found = [attribute for body in bodies for node in _nodes(body) for attribute in node.attribute]
    graphs = [model.graph, *(a.g for a in found if a.HasField("g"))]
    sparse = [a.sparse_tensor for a in found if a.HasField("sparse_tensor")]
    yield from (attribute.t for attribute in found if attribute.HasField("t"))
    for graph in graphs:
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
