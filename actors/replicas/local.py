"""Replicas that are plain objects in this process, and so need no Ray."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Unpack

from greenroom.actors import wire
from greenroom.actors.driver.driver import Driver, DriverSettings
from greenroom.actors.driver.replica import Parcel, arguments
from greenroom.actors.kinds import actor_class
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec


def local_driver(
    spec: PipelineSpec, options: EngineOptions, **settings: Unpack[DriverSettings]
) -> Driver:
    options = options.model_copy(update={"in_process": True})
    replicas = {
        name: [
            LocalReplica(spec, name, options, number)
            for number in range(options.replicas_of(spec, name) or 1)
        ]
        for name in spec.components
    }
    return Driver(spec, replicas, options, **settings)


class LocalReplica:
    """Its messages are still packed, so it behaves as an actor does."""

    def __init__(self, spec: PipelineSpec, name: str, options: EngineOptions, number: int) -> None:
        self.name = f"{name}-{number}"
        self._new_actor = partial(actor_class(spec, name), lambda: spec, name, options)
        self._actor: Any = self._new_actor()

    async def open(self) -> wire.Message:
        return await self.call("open", {})

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message:
        return wire.unpack(await getattr(self._actor, method)(*arguments(message, parcels)))

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel:
        size, content = await self._actor.run(*arguments(message, parcels))
        return Parcel(content, size)

    async def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]:
        async with aclosing(self._actor.generate(*arguments(message, parcels))) as updates:
            async for update in updates:
                yield wire.unpack(update)

    def replace(self) -> None:
        self._actor = self._new_actor()  # a thread cannot be killed, only left behind

    async def release(self) -> None:
        await self.call("close", {})
        del self._actor  # and with it the weights, though the caller may keep the pipeline
