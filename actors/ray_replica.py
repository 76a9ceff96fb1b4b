"""A replica that is a Ray actor."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from greenroom.actors import wire
from greenroom.actors.replica import Parcel, arguments
from greenroom.pipeline.errors import GreenroomError, UnavailableError, one_line


class RayReplica:
    def __init__(self, name: str, handle: Any) -> None:
        self.name = name
        self.handle = handle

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
            return Parcel(content, await size)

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

    async def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)

    def _method(self, name: str) -> Any:
        if not ray.is_initialized():  # the call would start a new Ray
            raise UnavailableError("Ray has been shut down")
        return getattr(self.handle, name)

    @contextmanager
    def _waiting_for(self, task: Any) -> Iterator[None]:
        """Cancels the task if its caller leaves, and turns Ray's errors into ours."""
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            if ray.is_initialized():
                ray.cancel(task)
            raise
        except RayTaskError as error:
            if isinstance(error.cause, GreenroomError):
                raise error.cause from None
            raise GreenroomError(f"{self.name} failed: {one_line(error.cause)}") from error
        except RayError as error:
            raise UnavailableError(
                f"the {self.name} actor is gone ({type(error).__name__})"
            ) from error
