"""The stateless seam for a transformer encoder.

The layers, which are nearly all of the work, run as a plan. ONNX Runtime runs what comes before
them (convolutions, positions) and after them (pooling, a projector), in whatever form that has.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from greenroom.pipeline.backends.native.compile.encoder import cut_encoder
from greenroom.pipeline.backends.native.compile.trunk import Trunk
from greenroom.pipeline.backends.native.compile.weights.precision import at_precision
from greenroom.pipeline.backends.ort.cuda import CudaSettings
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.backends.seams import ComponentSession, DeclinedError, NoCudaError
from greenroom.pipeline.errors import ModelError
from greenroom.pipeline.options import Precision
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.package.spec import Tensors


class NativeEncoder:
    def __init__(
        self,
        graph: Graph,
        open_trunk: Callable[[Trunk], ComponentSession],
        precision: Precision,
        threads: int,
        cuda: CudaSettings | None = None,
    ) -> None:
        self._outputs = list(graph.outputs)
        self._parts: list[tuple[Collection[str], ComponentSession]] = []
        dtypes = {name: port.dtype for name, port in graph.inputs.items()}
        session: ComponentSession
        fallbacks: tuple[str, ...] = ()
        is_partly_on_cpu = False
        for part in cut_encoder(graph):
            if isinstance(part, Trunk):
                session = open_trunk(replace(part, plan=at_precision(part.plan, precision)))
                dtypes |= {name: value.dtype for name, value in part.exits.items()}
                fallbacks += session.engine.fallbacks
                self.engine = replace(session.engine, fallbacks=fallbacks)
            else:
                session = _open_remainder(part.graph(graph, dtypes), threads, cuda)
                dtypes |= session.dtypes
                is_partly_on_cpu |= session.engine.device == "cpu"
            self._parts.append((part.inputs, session))
        if cuda and is_partly_on_cpu:
            detail = f"{self.engine.detail}, with what surrounds its layers on the CPU"
            self.engine = replace(self.engine, detail=detail)

    def run(self, feeds: Tensors) -> Tensors:
        known = dict(feeds)
        for inputs, session in self._parts:
            known |= session.run({name: known[name] for name in inputs})
        return {name: known[name] for name in self._outputs}


def _open_remainder(graph: Graph, threads: int, cuda: CudaSettings | None) -> OrtSession:
    """It is so little of the work that the CPU will do, if ONNX Runtime cannot use the GPU."""
    try:
        with suppress(NoCudaError):
            return OrtSession(graph, threads=threads, edited=True, cuda=cuda, keeps_memory=False)
        return OrtSession(graph, threads=threads, edited=True, keeps_memory=False)
    except ModelError as error:
        raise DeclinedError(f"it does not come apart around its layers: {error}") from error
