"""The replicas of a Serve deployment, each of which the driver can reach by name."""

import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import ray
from ray.serve.exceptions import RayServeException

from greenroom.actors import wire
from greenroom.actors.driver.replica import Parcel, arguments
from greenroom.actors.ray_private.serve import DeploymentView, references_to, replica_actor
from greenroom.actors.replicas.ray_replica import our_errors
from greenroom.pipeline.errors import GreenroomError, ReplicaLostError


class Roster:
    """Those that are running now. Make it on the driver's event loop."""

    def __init__(self, handle: Any) -> None:
        self._deployment = DeploymentView(handle)
        self._handle = handle.options(method_name="answer", stream=True)
        self._known: dict[Any, ServeReplica] = {}
        self._given_up = _GivenUp(handle.deployment_name)

    def __iter__(self) -> Iterator["ServeReplica"]:
        if self._deployment.is_given_up:
            return iter([self._given_up])
        running = self._deployment.replica_ids
        self._known = {
            key: self._known.get(key) or ServeReplica(self._handle, key) for key in running
        }
        return iter(self._known.values())


class ServeReplica:
    """It has one life: what Serve starts in its place has another name."""

    def __init__(self, handle: Any, replica_id: Any) -> None:
        self.name = f"{handle.deployment_name}-{replica_id.unique_id}"
        self._handle = handle
        self._id = replica_id

    async def open(self) -> wire.Message:
        return await self.call("open", {})

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message:
        async with self._ask(method, message, parcels) as items:
            return wire.unpack(await _next_value(items))

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel:
        async with self._ask("run", message, parcels) as items:
            size, content = await _next_value(items), await anext(items)
            return Parcel(content, size)

    async def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]:
        async with self._ask("generate", message, parcels) as items:
            while not (update := wire.unpack(await _next_value(items)))["finish_reason"]:
                yield update
        yield update

    def replace(self) -> None:
        """Serve would wait for three checks to fail, and then for its requests to end."""
        with suppress(ValueError):  # it has gone already
            ray.kill(replica_actor(self._id))

    async def release(self) -> None:
        """It is Serve's."""

    @asynccontextmanager
    async def _ask(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncIterator[Any]:
        """Gives references to the items of the answer."""
        # In the context of an HTTP request, Serve would end the call when that client leaves,
        # though other requests may be waiting for the same picture.
        response = contextvars.Context().run(
            self._handle.remote, method, *arguments(message, parcels), replica=self._id
        )
        try:
            with our_errors(self.name):
                try:
                    yield await references_to(response)
                except (RayServeException, StopAsyncIteration) as error:
                    raise ReplicaLostError(f"{self.name} is gone") from error
        except BaseException:
            response.cancel()
            raise


class _GivenUp(ServeReplica):
    """Stands for a deployment that Serve no longer tries to start, so that nobody waits for it."""

    def __init__(self, deployment: str) -> None:
        self.name = deployment

    async def open(self) -> wire.Message:
        problem = f"every replica of {self.name} died while it loaded"
        raise GreenroomError(f"{problem}, as one does that runs out of memory")


async def _next_value(items: Any) -> Any:
    if isinstance(value := await (await anext(items)), GreenroomError):
        raise value
    return value
