"""The stateless seam on ONNX Runtime."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from greenroom.kernels.plan import Array
from greenroom.pipeline.backends.seams import Engine
from greenroom.pipeline.errors import GreenroomError, InputError, ModelError, one_line
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Tensors

_FATAL_ONLY = 4  # errors reach us as exceptions, so logging them would say everything twice


@contextmanager
def _reporting(error: type[GreenroomError], action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # ONNX Runtime's errors have no common base
        raise error(f"ONNX Runtime cannot {action} {path.name}: {one_line(cause)}") from cause


class OrtSession:
    """`edited` says that `graph.model` is no longer what its file holds."""

    def __init__(self, graph: Graph, *, threads: int, edited: bool = False) -> None:
        self.engine = Engine("ort", "cpu", f"ONNX Runtime {ort.__version__}")
        self._path = graph.path
        self._outputs = graph.outputs
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        # Spin between the operators of a run, but leave the cores to other actors after it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        source: str | bytes = str(graph.path)
        if edited or graph.is_text:
            source = graph.model.SerializeToString()
            folder_key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder_key, str(graph.path.parent))
        with _reporting(ModelError, "load", self._path):
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )

    def run(self, feeds: Tensors) -> Tensors:
        binding = self.new_binding()
        for name, array in feeds.items():
            binding.input(name, array)
        return self.run_bound(binding, list(self._outputs))

    def new_binding(self) -> "Binding":
        return Binding(self._session.io_binding())

    def run_bound(self, binding: "Binding", fetched: list[str]) -> Tensors:
        """`fetched` names the outputs for ONNX Runtime to allocate, and to return."""
        for name in fetched:
            binding.fetch(name)
        with _reporting(InputError, "run", self._path):
            self._session.run_with_iobinding(binding.native)
        values = binding.native.get_outputs_as_ortvaluevector()
        return {
            name: _to_numpy(values[binding.outputs.index(name)], self._outputs[name].dtype)
            for name in fetched
        }


class Binding:
    """An IOBinding that keeps its arrays alive: ONNX Runtime holds only their addresses."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.outputs: list[str] = []
        self._arrays: dict[str, Array] = {}

    def input(self, name: str, array: Array) -> None:
        self.native.bind_input(name, *self._hold(name, np.require(array, requirements="CA")))

    def output(self, name: str, array: Array) -> None:
        self._note_output(name)
        self.native.bind_output(name, *self._hold(name, array))

    def fetch(self, name: str) -> None:
        self._note_output(name)
        self.native.bind_output(name, "cpu")

    def _note_output(self, name: str) -> None:
        if name not in self.outputs:
            self.outputs.append(name)

    def _hold(self, name: str, array: Array) -> tuple[Any, ...]:
        self._arrays[name] = array
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return "cpu", 0, element_type, array.shape, array.ctypes.data


def _to_numpy(value: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.isbuiltin == 1:
        array: Array = value.numpy()
        return array
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())  # such as bfloat16
    return np.frombuffer(data, dtype).reshape(value.shape())
