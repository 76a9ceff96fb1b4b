"""Having Ray Serve read a body no faster than the ingress does.

Its proxy and its replica each take all that they can get, and queue it without limit. An upload
that comes faster than it is spooled would so be held in memory after all.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from ray.serve._private.http_util import ASGIReceiveProxy
from starlette.types import Message, Receive

_MOST_MESSAGES = 32  # in each of the two queues; uvicorn's have up to about 256 KiB
_POLL_SECONDS = 0.01  # neither queue tells when it has room


def proxy_pacer() -> Callable[[Any], None]:
    """A function to run on Serve's `HTTPProxy`. It is a closure so that it travels by value."""

    def pace(proxy: Any) -> None:
        async def relay(receive: Receive, queue: Any) -> Any:
            async def when_there_is_room() -> Message:
                while len(queue._message_queue) >= _MOST_MESSAGES:
                    await asyncio.sleep(_POLL_SECONDS)
                return await receive()

            return await type(proxy).proxy_asgi_receive(proxy, when_there_is_room, queue)

        proxy.proxy_asgi_receive = relay

    return pace


def pace_replica(receive: Receive) -> None:
    if not isinstance(receive, ASGIReceiveProxy):  # behind HAProxy, there is no such relay
        return
    fetch, queue = receive._receive_asgi_messages, receive.queue

    async def when_there_is_room(request: Any) -> bytes:
        while queue.qsize() >= _MOST_MESSAGES:
            await asyncio.sleep(_POLL_SECONDS)
        return await fetch(request)

    receive._receive_asgi_messages = when_there_is_room
