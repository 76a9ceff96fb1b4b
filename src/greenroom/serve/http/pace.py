"""Cutting off a client that stalls or trickles, in its body or in reading its answer."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.types import Message, Send

MAX_SILENT_SECONDS = 60
MIN_BYTES_A_SECOND = 8 << 10
# A server takes a message of any size at once, and only the next one waits for the reader.
_SLICE_BYTES = 64 << 10

T = TypeVar("T")


class Patience:
    """How much longer a client may keep us waiting. Each byte that it moves earns some back."""

    def __init__(self) -> None:
        self._seconds: float = MAX_SILENT_SECONDS

    async def wait_for(self, transfer: Awaitable[T]) -> T:
        """Raises `TimeoutError` when it runs out."""
        started = time.monotonic()
        async with asyncio.timeout(self._seconds):
            result = await transfer
        self._seconds -= time.monotonic() - started
        return result

    def earn(self, size: int) -> None:
        self._seconds = min(self._seconds + size / MIN_BYTES_A_SECOND, MAX_SILENT_SECONDS)

    async def deliver(self, message: Message, send: Send) -> None:
        body, start = message.get("body", b""), 0
        while len(body) - start > _SLICE_BYTES:
            piece = body[start : (start := start + _SLICE_BYTES)]
            await self.wait_for(send({**message, "body": piece, "more_body": True}))
            self.earn(_SLICE_BYTES)
        await self.wait_for(send({**message, "body": body[start:]} if start else message))
        self.earn(len(body) - start)


def stall_limiter() -> Callable[[Any], None]:
    """A function that has Linux drop the connections of a uvicorn server that nobody reads.

    ASGI cannot: uvicorn closes a connection only once all that it holds has been read.
    It is a closure so that it travels by value, to a process that may have no greenroom.
    """
    milliseconds = int(MAX_SILENT_SECONDS * 1000)

    def limit(server: Any) -> None:
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            for listener in (each for bound in server.servers for each in bound.sockets):
                listener.setsockopt(socket.IPPROTO_TCP, option, milliseconds)

    return limit
