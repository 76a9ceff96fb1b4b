"""An actor as the body of a Serve deployment."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

from greenroom.actors.base import Actor
from greenroom.actors.ray_private.serve import listen_only_where_ray_does
from greenroom.pipeline.errors import GreenroomError, ReplicaLostError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import PipelineSpec


class Component:
    """Serve takes it to be running once it has loaded."""

    async def __init__(  # type: ignore[misc]
        self,
        actor_class: type[Actor],
        find_package: Callable[[], PipelineSpec],
        name: str,
        options: EngineOptions,
    ) -> None:
        listen_only_where_ray_does()
        self._actor: Any = actor_class(find_package, name, options)
        await self._load()

    async def _load(self) -> None:
        await self._actor.open(b"")

    async def check_health(self) -> None:
        """A decoder answers between two steps, so one that makes no progress fails this."""
        await self._actor.stats(b"")

    async def answer(self, method: str, *arguments: bytes, replica: object) -> AsyncIterator[Any]:
        """Every method as a stream, whose items the caller owns and may pass on unopened.

        Errors are items too: Serve logs those that are raised, and one may quote a prompt.
        """
        try:
            called = getattr(self._actor, method)(*arguments)
            if method == "generate":
                async with aclosing(called) as updates:
                    async for update in updates:
                        yield update
            else:
                for item in await called if method == "run" else [await called]:
                    yield item
        except GreenroomError as error:
            yield error


class Companion(Component):
    """Of one model among several. If its constructor raised, Serve would fail them all.

    So it runs even if it cannot load, and tells the cause to any driver that opens it.
    """

    async def _load(self) -> None:
        with suppress(Exception):
            await super()._load()

    async def check_health(self) -> None:
        with suppress(ReplicaLostError):  # it has not loaded
            await super().check_health()
