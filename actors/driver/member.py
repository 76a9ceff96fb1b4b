"""One life of a replica, as one driver sees it: from its opening until it is lost."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

from greenroom.actors import wire
from greenroom.actors.driver.replica import Parcel, Replica
from greenroom.actors.driver.routing import Prefixes
from greenroom.pipeline.errors import FaultError, ReplicaLostError

_FAULTY_REQUESTS = 2  # with no success between them


class Member:
    """Once it is lost, every call to it ends, also one that it would never have answered."""

    def __init__(self, replica: Replica, description: wire.Message) -> None:
        self.name = replica.name
        self.description = description
        self.stats: wire.Message = {}  # as of its last check
        self.load = 0  # the sequences or runs that this driver has on it
        self.prefixes = Prefixes(description.get("shared_pages", 0))
        self.loss: str | None = None
        self.on_loss: Callable[[], None] = lambda: None
        self._replica = replica
        self._waits: set[asyncio.Timeout] = set()
        self._faulted: set[object] = set()  # requests, since its last success

    def lose(self, reason: str) -> None:
        if not self.loss:
            self.loss = reason
            self.on_loss()
            for wait in self._waits:
                wait.reschedule(0)

    async def check(self) -> wire.Message:
        self.stats = await self.call("stats", {})
        return self.stats

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message:
        async with self._until_lost():
            return await self._replica.call(method, message, parcels)

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel:
        async with self._working_on(message):
            return await self._replica.run(message, parcels)

    async def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]:
        async with aclosing(self._replica.generate(message, parcels)) as updates:
            while True:
                async with self._working_on(message):
                    if (update := await anext(updates, None)) is None:
                        raise ReplicaLostError(f"{self.name} broke off an answer")
                yield update
                if update["finish_reason"]:
                    return

    @asynccontextmanager
    async def _working_on(self, message: wire.Message) -> AsyncIterator[None]:
        """A device that has faulted fails every call, though its actor lives and answers."""
        async with self._until_lost():
            try:
                yield
            except FaultError as error:
                self._faulted.add(message.get("request") or object())
                if len(self._faulted) < _FAULTY_REQUESTS or self._outlives_faults:
                    raise
                if not self.loss:
                    self._replica.replace()
                raise ReplicaLostError(f"{self.name} fails every request: {error}") from error
            self._faulted.clear()

    @property
    def _outlives_faults(self) -> bool:
        """On a CPU, a run of ONNX Runtime that fails leaves nothing broken behind."""
        return (self.description.get("backend"), self.description.get("device")) == ("ort", "cpu")

    @asynccontextmanager
    async def _until_lost(self) -> AsyncIterator[None]:
        if self.loss:
            raise ReplicaLostError(self.loss)
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            raise ReplicaLostError(self.loss) from None
        except ReplicaLostError as error:
            self.lose(str(error))
            raise
