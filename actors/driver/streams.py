"""Several things under way at once, read as one stream."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def merge(streams: Sequence[AsyncGenerator[T]]) -> AsyncGenerator[T]:
    """Items as they come. An error in one stream, or closing the result, closes them all."""
    return streams[0] if len(streams) == 1 else _interleave(streams)


async def _interleave(streams: Sequence[AsyncGenerator[T]]) -> AsyncGenerator[T]:
    pending = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                stream = pending.pop(task)
                if not isinstance(task.exception(), StopAsyncIteration):
                    item = task.result()
                    pending[asyncio.ensure_future(anext(stream))] = stream
                    yield item
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        await asyncio.gather(*(stream.aclose() for stream in streams))


async def in_order(
    work: Callable[[T], Coroutine[Any, Any, R]], items: Iterable[T], width: Callable[[], int]
) -> AsyncGenerator[R]:
    """The result for each item, with up to `width()` under way. Items are drawn on a thread."""
    source = iter(items)
    tasks: deque[asyncio.Task[R]] = deque()
    try:
        while (item := await asyncio.to_thread(lambda: next(source, None))) is not None:
            tasks.append(asyncio.create_task(work(item)))
            while tasks and (tasks[0].done() or len(tasks) >= width()):
                yield await tasks.popleft()
        while tasks:
            yield await tasks.popleft()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
