"""Reading several async generators as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

T = TypeVar("T")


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
