"""The actor of a stateless component."""

import asyncio
import logging
import time
from concurrent.futures import Future
from dataclasses import asdict

from greenroom.actors import wire
from greenroom.actors.base import Actor
from greenroom.pipeline.backends.seams import ComponentSession
from greenroom.pipeline.backends.select import open_session
from greenroom.pipeline.decode.inputs import routed_outputs
from greenroom.pipeline.errors import FaultError, GreenroomError, one_line

logger = logging.getLogger(__name__)


class ComponentActor(Actor):
    _session: ComponentSession
    _current_run: Future[None] | None = None
    _runs = 0

    async def run(self, message: bytes, *parcels: bytes) -> tuple[int, bytes]:
        """The size of the outputs, which the driver reads, and the outputs, which it passes on."""
        self._require_open()
        outputs = await asyncio.wrap_future(self._worker.submit(self._run, message, parcels))
        return len(outputs), outputs

    async def stats(self, _: bytes) -> bytes:
        self._require_open()
        if self._current_run:  # not the runs behind it: a long queue is no fault
            await asyncio.wrap_future(self._current_run)
        return wire.pack({"runs": self._runs})

    def _open(self) -> wire.Message:
        component = self._spec.components[self._name]
        self._session = open_session(self._spec, component, self._options).component
        return asdict(self._session.engine)

    def _run(self, message: bytes, parcels: tuple[bytes, ...]) -> bytes:
        spec, order, start = self._spec, wire.unpack(message), time.perf_counter()
        component, run = spec.components[self._name], Future[None]()
        run.set_running_or_notify_cancel()
        self._current_run = run
        self._runs += 1
        try:
            feeds = spec.feeds(component, order["tokens"], wire.unpack_tensors(spec, parcels))
            outputs = self._session.run(feeds)
        except GreenroomError:
            raise
        except Exception as error:
            raise FaultError(f"{self._name} failed: {one_line(error)}") from error
        finally:
            run.set_result(None)
        if request := order.get("request"):
            seconds = time.perf_counter() - start
            logger.info("request %s: %s ran in %.3f s", request, self._name, seconds)
        return wire.pack(routed_outputs(spec, component, outputs))
