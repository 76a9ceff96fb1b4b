"""How the driver reaches one copy of a component, and the way that needs no Ray."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from greenroom.actors import wire
from greenroom.actors.component import ComponentActor
from greenroom.actors.decoder import DecoderActor
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec, Tensors


@dataclass(frozen=True)
class Parcel:
    """Packed tensors, which the driver hands on without opening."""

    content: Any  # bytes, or a reference to them in Ray's object store
    size: int

    @staticmethod
    def of(tensors: Tensors) -> "Parcel":
        content = wire.pack(tensors)
        return Parcel(content, len(content))


class Replica(Protocol):
    """A replica that dies makes its calls raise UnavailableError."""

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message: ...

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel: ...

    def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]: ...

    async def close(self) -> None: ...


def actor_class(spec: PipelineSpec, name: str) -> type[ComponentActor | DecoderActor]:
    return DecoderActor if name == spec.decoder_name else ComponentActor


def arguments(message: wire.Message, parcels: Sequence[Parcel]) -> list[Any]:
    return [wire.pack(message), *(parcel.content for parcel in parcels)]


class LocalReplica:
    """The actor as a plain object. Its messages are still packed, so it behaves the same."""

    def __init__(self, spec: PipelineSpec, name: str, options: EngineOptions) -> None:
        self._actor: Any = actor_class(spec, name)(spec, name, options)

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

    async def close(self) -> None:
        await self.call("close", {})
        del self._actor  # and with it the weights, though the caller may keep the pipeline
