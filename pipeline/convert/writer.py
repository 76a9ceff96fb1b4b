"""Writing ONNX graphs that compute in float32 and keep their weights as the checkpoint has them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from greenroom.kernels.arrays import Array
from greenroom.pipeline.convert.checkpoint import Checkpoint
from greenroom.pipeline.convert.quantized import writing
from greenroom.pipeline.convert.quantized.layout import Layout
from greenroom.pipeline.convert.weight_file import WeightFile
from greenroom.pipeline.package.fingerprint import short_hash

WEIGHT_FILE = "weights.data"
PRODUCER = "greenroom"
_INLINE_BYTES = 1024

Shape = Sequence[int | str]
Edit = Callable[[Array], Array]


class PackageWriter:
    """One weight file for all of a package's graphs, so that a tied weight is stored once."""

    writes_encoders = True

    def __init__(
        self, checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]
    ) -> None:
        self.checkpoint = checkpoint
        self.folder = folder
        self._advance = advance
        self._stored: dict[str, TensorProto] = {}

    def __enter__(self) -> Self:
        self._file = self._open_file()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def store(self, name: str, array: Array) -> TensorProto:
        if array.nbytes < _INLINE_BYTES:
            return onnx.numpy_helper.from_array(array, name)
        if name not in self._stored:
            self._stored[name] = self._file.write(name, array)
        return self._stored[name]

    def store_pieces(self, name: str, pieces: Iterable[Array], shape: Sequence[int]) -> TensorProto:
        if name not in self._stored:
            self._stored[name] = self._file.write_pieces(name, pieces, shape)
        return self._stored[name]

    def _open_file(self) -> WeightFile:
        return WeightFile(self.folder / WEIGHT_FILE, self._note_written)

    def _note_written(self, size: int) -> None:
        self.checkpoint.shards.release()
        self._advance(size)


class GraphWriter:
    """Values are their names. `scope` prefixes the names of the nodes that follow."""

    def __init__(self, package: PackageWriter) -> None:
        self.package = package
        self.scope = ""
        self._graph = onnx.GraphProto()
        self._constants: set[str] = set()
        self._gathered: dict[tuple[str, str], str] = {}
        self._functions: dict[str, onnx.FunctionProto] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, shape: Shape) -> str:
        self._graph.output.append(_value_info(name, np.float32, shape))
        return name

    def op(self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node, and return its first output. `domain.Name` leaves the default domain."""
        domain, _, op_type = op_type.rpartition(".")
        name = f"{self.scope}/{op_type}_{len(self._graph.node)}"
        outputs = [output or name for output in outputs or [""]]
        node = helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes)
        self._graph.node.append(node)
        return outputs[0]

    def call(self, function: onnx.FunctionProto, *inputs: str) -> str:
        """Add a node whose operator the graph itself defines."""
        operator = f"{function.domain}.{function.name}"
        self._functions[operator] = function
        return self.op(operator, *inputs)

    def constant(self, name: str, array: Array) -> str:
        if name not in self._constants:
            self._constants.add(name)
            self._graph.initializer.append(self.package.store(name, array))
        return name

    def ints(self, value: int | list[int]) -> str:
        return self.constant(f"int64 {value}", np.array(value, np.int64))

    def number(self, value: float) -> str:
        return self.constant(f"float32 {value}", np.array(value, np.float32))

    def in_pieces(self, name: str, pieces: Iterable[Array], shape: Sequence[int]) -> str:
        """A constant, of which one piece at a time is in memory."""
        if name not in self._constants:
            self._constants.add(name)
            self._graph.initializer.append(self.package.store_pieces(name, pieces, shape))
        return name

    def stacked(self, name: str, count: int, read: Callable[[int], Array]) -> str:
        """A constant of [count, ...]."""
        return self.in_pieces(name, map(read, range(count)), (count, *read(0).shape))

    def columns(self, x: str, chosen: Array) -> str:
        """Products that want the same ones share them, and so can be fused."""
        order = self.constant(f"columns {short_hash(chosen.tolist())}", chosen)
        if (x, order) not in self._gathered:
            self._gathered[x, order] = self.op("Gather", x, order, axis=-1)
        return self._gathered[x, order]

    def stored(
        self, name: str, shape: tuple[int, ...], edit: Edit = np.asarray, part: str = ""
    ) -> str:
        """A checkpoint's tensor, in its own type. `part` tells apart several edits of one."""
        return self.constant(name + part, edit(self.package.checkpoint.tensor(name, shape)))

    def widen(self, value: str) -> str:
        return self.op("Cast", value, to=TensorProto.FLOAT)

    def weight(
        self, name: str, shape: tuple[int, ...], edit: Edit = np.asarray, part: str = ""
    ) -> str:
        return self.widen(self.stored(name, shape, edit, part))

    def linear(
        self,
        x: str,
        layer: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        part: str = "",
        edit_inputs: Edit = np.asarray,
        edit_outputs: Edit = np.asarray,
    ) -> str:
        """torch.nn.Linear. A missing bias is zero. The edits work on the last axis.

        A quantised layer keeps its codes, if the edits only pick, reorder and pad.
        """
        name, shape = f"{layer}.weight", (outputs, inputs)
        coded = self.package.checkpoint.coded(name, shape)
        if coded and (layout := Layout.edited(coded, edit_outputs, edit_inputs)):
            y = writing.product(self, x, f"{name}{part} codes", layout)
        else:
            weight = self.weight(name, shape, lambda w: edit_outputs(edit_inputs(w).T), part)
            y = self.op("MatMul", x, weight)
        if bias and f"{layer}.bias" in self.package.checkpoint:
            y = self.op("Add", y, self.weight(f"{layer}.bias", (outputs,), edit_outputs, part))
        return y

    def tied_head(self, x: str, token_table: str) -> str:
        return self.op("MatMul", x, self.op("Transpose", self.widen(token_table), perm=[1, 0]))

    def layer_norm(self, x: str, layer: str, width: int, epsilon: float) -> str:
        terms = [self.weight(f"{layer}.{term}", (width,)) for term in ("weight", "bias")]
        return self.op("LayerNormalization", x, *terms, epsilon=epsilon)

    def finish(self, value: str, name: str, shape: Shape) -> None:
        """Make a node's result the graph's first output, under this name."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [name if each == value else each for each in names]
        self._graph.output.insert(0, _value_info(name, np.float32, shape))

    def save(self, filename: str) -> str:
        self._graph.name = Path(filename).stem
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        types = {tensor.data_type for tensor in self._graph.initializer}
        version = 12 if TensorProto.FLOAT8E8M0 in types else 11
        functions = list(self._functions.values())
        opsets += [helper.make_opsetid(name, 1) for name in sorted({f.domain for f in functions})]
        model = helper.make_model(
            self._graph,
            opset_imports=opsets,
            functions=functions,
            ir_version=version,
            producer_name=PRODUCER,
        )
        (self.package.folder / filename).write_bytes(model.SerializeToString())
        return filename


def _value_info(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)
