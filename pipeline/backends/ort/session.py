"""The stateless seam on ONNX Runtime."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from greenroom.kernels.arrays import Array
from greenroom.kernels.cuda.device import CAPTURE_LOCK, Matrix, address_of
from greenroom.pipeline.backends.ort.cuda import (
    CudaSettings,
    heavy_operators_on_cpu,
    load_libraries,
)
from greenroom.pipeline.backends.ort.memory import Kv, to_numpy
from greenroom.pipeline.backends.seams import Engine
from greenroom.pipeline.errors import FaultError, GreenroomError, ModelError, one_line
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Tensors

logger = logging.getLogger(__name__)

_FATAL_ONLY = 4  # errors reach us as exceptions, so logging them would say everything twice


@contextmanager
def _reporting(error: type[GreenroomError], action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # ONNX Runtime's errors have no common base
        raise error(f"ONNX Runtime cannot {action} {path.name}: {one_line(cause)}") from cause


def _dtype(spelled: str) -> np.dtype[Any]:
    """From such as "tensor(float)"."""
    code = onnx.TensorProto.DataType.Value(spelled.removeprefix("tensor(")[:-1].upper())
    return onnx.helper.tensor_dtype_to_np_dtype(code)


class OrtSession:
    """`edited` says that `graph.model` is no longer what its file holds.

    With `cuda` it runs on the GPU, or raises NoCudaError.
    If it `keeps_memory`, it holds as much of the host's between runs as its largest has needed.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        threads: int,
        edited: bool = False,
        cuda: CudaSettings | None = None,
        keeps_memory: bool = True,
    ) -> None:
        self._path = graph.path
        self._lock: AbstractContextManager[object] = CAPTURE_LOCK if cuda else nullcontext()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = keeps_memory
        options.log_severity_level = _FATAL_ONLY
        # Spin between the operators of a run, but leave the cores to other actors after it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        source: str | bytes = str(graph.path)
        if edited or graph.is_text or graph.has_links:
            source, folder = graph.without_links()
            folder_key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder_key, str(folder))
        providers: list[Any] = ["CPUExecutionProvider"]
        if cuda:
            load_libraries()
            providers.insert(0, cuda.provider())
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with self._lock, _reporting(ModelError, "load", self._path):
            self._session = ort.InferenceSession(source, options, providers, enable_fallback=False)
            self.dtypes = {port.name: _dtype(port.type) for port in self._session.get_outputs()}

        detail = f"ONNX Runtime {ort.__version__}"
        self.left_on_cpu = heavy_operators_on_cpu(self._session) if cuda else []
        if self.left_on_cpu:
            detail += f", with {' and '.join(self.left_on_cpu)} on the CPU"
            logger.warning("%s runs on %s: CUDA has no such kernel", self._path.name, detail)
        self.engine = Engine("ort", "cuda" if cuda else "cpu", detail)

    def run(self, feeds: Tensors) -> Tensors:
        binding = self.new_binding()
        for name, array in feeds.items():
            binding.input(name, array)
        values = self.run_bound(binding, list(self.dtypes))
        # An input that is also an output comes back as a bare view, which would outlive its array.
        return {
            name: feeds[name] if name in feeds else to_numpy(values[name], dtype)
            for name, dtype in self.dtypes.items()
        }

    def new_binding(self, device: str = "cpu") -> "Binding":
        return Binding(self._session.io_binding(), device)

    def run_bound(self, binding: "Binding", fetched: list[str]) -> dict[str, Any]:
        """`fetched` names the outputs for ONNX Runtime to allocate, and to return as OrtValues."""
        for name in fetched:
            binding.fetch(name)
        with self._lock, _reporting(FaultError, "run", self._path):
            self._session.run_with_iobinding(binding.native)
        values = binding.native.get_outputs_as_ortvaluevector()
        return {name: values[binding.outputs.index(name)] for name in fetched}


class Binding:
    """An IOBinding that keeps its arrays alive: ONNX Runtime holds only their addresses.

    KV and the fetched outputs are on `device`. Other inputs are on the host.
    """

    def __init__(self, native: Any, device: str) -> None:
        self.native = native
        self.outputs: list[str] = []
        self._device = device
        self._held: dict[str, Matrix] = {}

    def input(self, name: str, array: Array) -> None:
        array = np.require(array, requirements=("C", "A"))
        self.native.bind_input(name, "cpu", *self._hold(name, array, array.shape))

    def carry(self, name: str, value: Any) -> None:
        """An earlier run's output, from wherever it is."""
        self._held[name] = value
        self.native.bind_ortvalue_input(name, ort.OrtValue(value))

    def past(self, name: str, kv: Kv) -> None:
        self.native.bind_input(name, self._device, *self._hold(name, kv.matrix, kv.shape))

    def present(self, name: str, kv: Kv) -> None:
        self._note_output(name)
        self.native.bind_output(name, self._device, *self._hold(name, kv.matrix, kv.shape))

    def fetch(self, name: str) -> None:
        self._note_output(name)
        self.native.bind_output(name, self._device)

    def _note_output(self, name: str) -> None:
        if name not in self.outputs:
            self.outputs.append(name)

    def _hold(self, name: str, data: Matrix, shape: tuple[int, ...]) -> tuple[Any, ...]:
        self._held[name] = data
        return 0, onnx.helper.np_dtype_to_tensor_dtype(data.dtype), shape, address_of(data)
