"""The service under uvicorn alone, with its components in this process."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import uvicorn

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.event_loop import EventLoop
from greenroom.actors.replicas.local import local_driver
from greenroom.serve.config import ServiceConfig
from greenroom.serve.front import Front
from greenroom.serve.http.pace import stall_limiter
from greenroom.serve.lineup import Lineup
from greenroom.serve.running import Running


@contextmanager
def running(config: ServiceConfig, lineup: Lineup, port: int) -> Iterator[Running]:
    """On a thread of its own, where uvicorn leaves the signals to us."""

    engines = lineup.placed(config.models, gpus=1)  # a process uses no more

    def new_driver(name: str) -> Driver:
        if name in lineup.failures:
            raise lineup.failures[name]
        return local_driver(lineup.specs[name], engines[name])

    async def start() -> Running:
        front = Front(config.models, config.http, new_driver)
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
        while not server.started:
            await asyncio.sleep(0.01)
        stall_limiter()(server)
        names = await front.opening
        return Running(names, lambda seconds: loop.run(front.drain(seconds)))

    with ExitStack() as stack:
        loop = stack.enter_context(closing(EventLoop()))
        yield loop.run(start())
