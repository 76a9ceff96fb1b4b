"""An open driver on a thread of its own, for callers on any other threads and event loops."""

import asyncio
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, closing, suppress
from typing import Any, TypeAlias, TypeVar

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.event_loop import EventLoop
from greenroom.pipeline.errors import GreenroomError

T = TypeVar("T")
Delivery: TypeAlias = T | BaseException | None  # None ends a stream


class Host:
    def __init__(self, driver: Driver) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._process = os.getpid()
        with ExitStack() as stack:
            self._loop = loop = stack.enter_context(closing(EventLoop()))
            stack.callback(lambda: loop.run(driver.close()))
            stack.callback(loop.cancel_all)
            loop.run(driver.open())
            self._ending = stack.pop_all()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child of its process, which has none of its threads."""
        return os.getpid() != self._process

    def close(self) -> None:
        """Cancels whatever is under way, and closes the driver."""
        with self._lock:
            self._is_closed, ending = True, self._ending.pop_all()
        ending.close()

    def submit(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        """Cancelling the future cancels the work."""
        if self.is_forked:
            raise GreenroomError("a pipeline cannot be used after a fork; load one in the child")
        with self._lock:
            if self._is_closed:
                raise GreenroomError("the pipeline is closed")
            return self._loop.submit(work(*arguments))

    def stream(self, pieces: AsyncGenerator[T]) -> Generator[T]:
        """From the driver's event loop to the caller's thread."""
        inbox: queue.SimpleQueue[Delivery[T]] = queue.SimpleQueue()
        request = self._start(pieces, inbox.put)
        try:
            while piece := _opened(inbox.get()):
                yield piece
        finally:
            request.cancel()
            del request  # see `_opened`

    async def astream(self, pieces: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """From the driver's event loop to the caller's."""
        inbox: asyncio.Queue[Delivery[T]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(delivery: Delivery[T]) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, delivery)

        request = self._start(pieces, deliver)
        try:
            while piece := _opened(await inbox.get()):
                yield piece
        finally:
            request.cancel()
            del request  # see `_opened`

    def _start(
        self, pieces: AsyncGenerator[T], deliver: Callable[[Delivery[T]], None]
    ) -> Future[None]:
        async def pump() -> None:
            async with aclosing(pieces):
                async for piece in pieces:
                    deliver(piece)

        def finish(request: Future[None]) -> None:
            closed = GreenroomError("the pipeline was closed")
            deliver(closed if request.cancelled() else request.exception())

        request = self.submit(pump)
        request.add_done_callback(finish)
        return request


def _opened(delivery: Delivery[T]) -> T | None:
    try:
        if isinstance(delivery, BaseException):
            raise delivery
        return delivery
    finally:
        del delivery  # a frame that holds its own error is a cycle, which would keep the prompt
