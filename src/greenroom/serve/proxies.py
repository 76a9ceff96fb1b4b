"""What stands between a client and the ingress on Ray Serve, and what it hides."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from greenroom.actors.ray_private.serve import IS_BEHIND_HAPROXY, Controller, in_proxy, proxy_pacer
from greenroom.serve.http.addresses import is_loopback
from greenroom.serve.http.pace import stall_limiter

_ROUND_SECONDS = 10


class Proxies:
    def __init__(self) -> None:
        self._controller = Controller()

    @property
    def hide_addresses(self) -> bool:
        """HAProxy connects from its own, and passes on whatever a client says of itself."""
        return IS_BEHIND_HAPROXY and not is_loopback(self._controller.http_host)

    async def limit_clients(self) -> None:
        """Their stalls and their speed, in each proxy, as those come and go.

        Serve takes an answer as fast as it is made and keeps it for the reader, without limit,
        so the ingress never sees one stall.
        """
        limited = set[Any]()
        while not IS_BEHIND_HAPROXY:  # which has its own limit
            with suppress(RayError):  # one that is starting or dying
                proxies = await self._controller.proxies()
                limited &= proxies
                for proxy in proxies - limited:
                    await in_proxy(proxy, stall_limiter(), proxy_pacer())
                    limited.add(proxy)
            await asyncio.sleep(_ROUND_SECONDS)
