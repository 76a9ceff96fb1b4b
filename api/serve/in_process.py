"""The service under uvicorn alone, with its components in this process."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import uvicorn

from greenroom.actors.local import local_driver
from greenroom.pipe import start_event_loop
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.serve.config import ServiceConfig
from greenroom.serve.front import Front

T = TypeVar("T")


@contextmanager
def running(
    config: ServiceConfig, spec: PipelineSpec, port: int
) -> Iterator[Callable[[float], int]]:
    """On a thread of its own, where uvicorn leaves the signals to us."""

    def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def start() -> Front:
        front = Front(local_driver(spec, config.engine), config.http)
        options = uvicorn.Config(
            front, config.http.host, port, log_level="critical", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(options)
        serving = asyncio.create_task(server.serve())

        async def stop() -> None:
            server.should_exit = True
            await serving
            await front.close()

        stack.callback(lambda: wait_for(stop()))
        await front.opening
        while not server.started:
            await asyncio.sleep(0.01)
        return front

    with ExitStack() as stack:
        loop = start_event_loop(stack)
        front = wait_for(start())
        yield lambda seconds: wait_for(front.drain(seconds))
