"""A replica that is a Ray actor."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError

from greenroom.actors import wire
from greenroom.actors.driver.replica import Parcel, arguments
from greenroom.pipeline.errors import (
    GreenroomError,
    ReplicaLostError,
    TensorsLostError,
    UnavailableError,
    one_line,
)

_LOADS = 3  # of a model whose loading kills the actor


class RayReplica:
    """Ray restarts the actor when it dies. The handle stays good, but the actor must be opened."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name = name
        self.handle = handle

    async def open(self) -> wire.Message:
        for _ in range(_LOADS):
            try:
                await self._method("ready").options(max_task_retries=-1).remote()
                return await self.call("open", {})
            except (RayActorError, ReplicaLostError) as error:
                cause = type(error.__cause__ or error).__name__
        raise UnavailableError(f"the {self.name} actor is gone ({cause})")

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message:
        answer = self._method(method).remote(*arguments(message, parcels))
        with self._waiting_for(answer):
            return wire.unpack(await answer)

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel:
        """Only the size comes here. The tensors go from this actor straight to the next."""
        size, content = (
            self._method("run").options(num_returns=2).remote(*arguments(message, parcels))
        )
        with self._waiting_for(size):
            try:
                return Parcel(content, await size)
            except RayTaskError:
                await content  # it holds the same error, which Ray prints unless it is read
                raise

    async def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]:
        updates = self._method("generate").remote(*arguments(message, parcels))
        with self._waiting_for(updates):
            async for reference in updates:
                update = wire.unpack(await reference)
                yield update
                if update["finish_reason"]:
                    return

    def replace(self) -> None:
        ray.kill(self.handle, no_restart=False)

    async def release(self) -> None:
        """Other drivers may use the actor still. It ends with whoever started it."""

    def _method(self, name: str) -> Any:
        if not ray.is_initialized():  # the call would start a new Ray
            raise UnavailableError("Ray has been shut down")
        return getattr(self.handle, name)

    @contextmanager
    def _waiting_for(self, task: Any) -> Iterator[None]:
        """Cancels the task if its caller leaves."""
        try:
            with our_errors(self.name):
                yield
        except (asyncio.CancelledError, GeneratorExit):
            if ray.is_initialized():
                ray.cancel(task)
            raise


@contextmanager
def our_errors(replica: str) -> Iterator[None]:
    """Turns Ray's errors into ours."""
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, GreenroomError):
            raise cause from None
        if isinstance(cause, ObjectLostError):
            raise TensorsLostError(f"the inputs of {replica} were lost with a node") from error
        if cause is not error:
            raise GreenroomError(f"{replica} failed: {one_line(cause)}") from error
        raise ReplicaLostError(f"the {replica} actor is gone ({type(error).__name__})") from error
