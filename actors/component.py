"""The actor of a stateless component. A plain class: Ray wraps it, or the driver holds it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from greenroom.actors import wire
from greenroom.actors.notices import with_warnings
from greenroom.pipeline.backends.seams import ComponentSession
from greenroom.pipeline.backends.select import open_session
from greenroom.pipeline.decode.inputs import routed_outputs
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec


class ComponentActor:
    _session: ComponentSession

    def __init__(self, spec: PipelineSpec, name: str, options: EngineOptions) -> None:
        self._spec = spec
        self._component = spec.components[name]
        self._options = options
        self._runs = 0
        # One run at a time, in order. A call cancelled while it waits here never starts.
        self._thread = ThreadPoolExecutor(1, f"greenroom-{name}")

    async def open(self, _: bytes) -> bytes:
        """Apart from the constructor, so that a failure reaches the caller as itself."""
        return await asyncio.wrap_future(
            self._thread.submit(with_warnings, self._open, self._options)
        )

    async def run(self, message: bytes, *parcels: bytes) -> tuple[int, bytes]:
        """The size of the outputs, which the driver reads, and the outputs, which it passes on."""
        outputs = await asyncio.wrap_future(self._thread.submit(self._run, message, parcels))
        return len(outputs), outputs

    async def stats(self, _: bytes) -> bytes:
        return wire.pack({"runs": self._runs})

    async def close(self, _: bytes) -> bytes:
        self._thread.shutdown(cancel_futures=True)
        return wire.pack({})

    def _open(self) -> wire.Message:
        self._session = open_session(self._spec, self._component, self._options).component
        return asdict(self._session.engine)

    def _run(self, message: bytes, parcels: tuple[bytes, ...]) -> bytes:
        component, tokens = self._component, wire.unpack(message)["tokens"]
        self._runs += 1
        outputs = self._session.run(
            self._spec.feeds(component, tokens, wire.unpack_tensors(self._spec, parcels))
        )
        return wire.pack(routed_outputs(self._spec, component, outputs))
