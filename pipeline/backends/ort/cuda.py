"""ONNX Runtime's CUDA provider, which left to itself would quietly hand its work to the CPU."""

import io
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from greenroom.kernels.cuda.probe import INSTALL_HINT
from greenroom.pipeline.backends.seams import NoCudaError

PROVIDER = "CUDAExecutionProvider"
_HEAVY = ("Attention", "MatMul", "Gemm", "Conv")  # shape arithmetic belongs on the CPU
_STDOUT_LOCK = threading.Lock()  # two redirections at once would leave the wrong stream in place


@dataclass(frozen=True)
class CudaSettings:
    exact: bool
    memory: int | None = None  # a cap on the session's arena, in bytes

    def provider(self) -> tuple[str, dict[str, Any]]:
        options = {
            "use_tf32": int(not self.exact),
            "arena_extend_strategy": "kSameAsRequested",  # the card is shared
            "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm, per shape
        }
        return PROVIDER, options | ({"gpu_mem_limit": self.memory} if self.memory else {})


def load_libraries() -> None:
    """After CuPy's probe: the NVRTC that this loads could not find its own built-ins."""
    if PROVIDER not in ort.get_available_providers():
        raise NoCudaError("this ONNX Runtime has no CUDA provider: install onnxruntime-gpu")
    with _STDOUT_LOCK, redirect_stdout(io.StringIO()) as report:  # it prints its failures
        ort.preload_dlls()
    lines = report.getvalue().splitlines()
    missing = [line.split()[3].rstrip(":") for line in lines if line.startswith("Failed to load")]
    if missing:
        raise NoCudaError(f"ONNX Runtime cannot load {', '.join(missing)}: {INSTALL_HINT}")


def heavy_operators_on_cpu(session: Any) -> list[str]:
    """Those that the provider has no kernel for, such as GroupQueryAttention in float32."""
    if session.get_providers()[0] != PROVIDER:
        raise NoCudaError("ONNX Runtime's CUDA provider did not start; its log above says why")
    parts = (p for p in session.get_provider_graph_assignment_info() if p.ep_name != PROVIDER)
    operators = {node.op_type for part in parts for node in part.get_nodes()}
    return sorted(name for name in operators if any(word in name for word in _HEAVY))
