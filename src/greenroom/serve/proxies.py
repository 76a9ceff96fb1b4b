"""What stands between a client and the ingress on Ray Serve, and what it hides."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
from ray.serve.context import _get_global_client

from greenroom.serve.backpressure import proxy_pacer
from greenroom.serve.http.addresses import is_loopback
from greenroom.serve.http.pace import stall_limiter

_ROUND_SECONDS = 10


class Proxies:
    def __init__(self) -> None:
        self._serve: Any = _get_global_client()

    @property
    def hide_addresses(self) -> bool:
        """HAProxy connects from its own, and passes on whatever a client says of itself."""
        return RAY_SERVE_ENABLE_HA_PROXY and not is_loopback(self._serve.http_config.host)

    async def limit_clients(self) -> None:
        """Their stalls and their speed, in each proxy, as those come and go.

        Serve takes an answer as fast as it is made and keeps it for the reader, without limit,
        so the ingress never sees one stall.
        """
        limit, pace, limited = stall_limiter(), proxy_pacer(), set[Any]()

        def in_proxy(proxy: Any) -> None:
            _, server = proxy._start_http_server_task.result()
            limit(server)
            pace(proxy.http_proxy)

        while not RAY_SERVE_ENABLE_HA_PROXY:  # which has its own limit
            with suppress(RayError):  # one that is starting or dying
                proxies = set((await self._serve._controller.get_proxies.remote()).values())
                limited &= proxies
                for proxy in proxies - limited:
                    await proxy.__ray_call__.remote(in_proxy)
                    limited.add(proxy)
            await asyncio.sleep(_ROUND_SECONDS)
