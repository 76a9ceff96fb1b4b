"""How the driver reaches one copy of a component."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from greenroom.actors import wire
from greenroom.pipeline.package.spec import Tensors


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
    """A replica that dies makes its calls raise ReplicaLostError."""

    name: str

    async def open(self) -> wire.Message:
        """What it has loaded, once it has. Any other error than a loss means that it cannot."""

    async def call(
        self, method: str, message: wire.Message, parcels: Sequence[Parcel] = ()
    ) -> wire.Message: ...

    async def run(self, message: wire.Message, parcels: Sequence[Parcel]) -> Parcel: ...

    def generate(
        self, message: wire.Message, parcels: Sequence[Parcel]
    ) -> AsyncGenerator[wire.Message]: ...

    def replace(self) -> None:
        """End it, because it is stuck, so that a fresh one takes its place."""

    async def release(self) -> None:
        """The driver has done with it."""


def arguments(message: wire.Message, parcels: Sequence[Parcel]) -> list[Any]:
    return [wire.pack(message), *(parcel.content for parcel in parcels)]
