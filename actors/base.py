"""What the actors share. They are plain classes, for Ray or Serve to wrap or a driver to hold."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from greenroom.actors import wire
from greenroom.actors.identity import fingerprint
from greenroom.pipeline.errors import ReplicaLostError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.holds import Hold
from greenroom.pipeline.package.spec import PipelineSpec


class Actor(ABC):
    """`find_package` runs where the actor does, since each machine keeps its own copy."""

    _spec: PipelineSpec

    def __init__(
        self, find_package: Callable[[], PipelineSpec], name: str, options: EngineOptions
    ) -> None:
        self._find_package = find_package
        self._name = name
        self._options = options
        self._description: bytes | None = None
        self._opening: Future[bytes] | None = None
        self._hold = Hold()
        # One piece of work at a time, in order. A call cancelled while it waits here never starts.
        self._worker = ThreadPoolExecutor(1, f"greenroom-{name}")

    async def ready(self) -> None:  # noqa: B027
        """Answers as soon as the actor runs."""

    async def open(self, _: bytes) -> bytes:
        """Loads once, however many drivers ask, and tells each what it has loaded.

        Apart from the constructor, so that a failure reaches the caller as itself.
        """
        if self._description:  # the worker may have a long queue
            return self._description
        self._opening = self._worker.submit(self._open_once)
        return await asyncio.wrap_future(self._opening)

    @abstractmethod
    async def stats(self, _: bytes) -> bytes:
        """Answers between two pieces of work, so an actor that is stuck in one never does."""

    async def close(self, _: bytes) -> bytes:
        if self._opening and self._opening.running():  # other models may share this event loop
            await asyncio.gather(asyncio.wrap_future(self._opening), return_exceptions=True)
        self._worker.shutdown(cancel_futures=True)
        self._hold.close()
        return wire.pack({})

    @abstractmethod
    def _open(self) -> wire.Message: ...

    def _require_open(self) -> None:
        if not self._description:
            raise ReplicaLostError(f"the {self._name} actor has been restarted")

    def _open_once(self) -> bytes:
        if self._description:
            return self._description
        if not self._options.in_process:  # there the log is the user's own already
            from greenroom.actors.relay import send_warnings

            send_warnings()
        self._spec = self._find_package()
        self._hold = Hold.of(self._spec)
        description = self._open()
        description["fingerprint"] = fingerprint(self._spec, self._options)
        self._description = wire.pack(description)
        return self._description
