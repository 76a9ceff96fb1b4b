"""The service under uvicorn alone, with its components in this process."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import uvicorn

from greenroom.actors.driver.event_loop import EventLoop
from greenroom.actors.replicas.local import local_driver
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.serve.config import ServiceConfig
from greenroom.serve.front import Front
from greenroom.serve.http.pace import stall_limiter


@contextmanager
def running(
    config: ServiceConfig, spec: PipelineSpec, port: int
) -> Iterator[Callable[[float], int]]:
    """On a thread of its own, where uvicorn leaves the signals to us."""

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

        stack.callback(lambda: loop.run(stop()))
        await front.opening
        while not server.started:
            await asyncio.sleep(0.01)
        stall_limiter()(server)
        return front

    with ExitStack() as stack:
        loop = stack.enter_context(closing(EventLoop()))
        front = loop.run(start())
        yield lambda seconds: loop.run(front.drain(seconds))
