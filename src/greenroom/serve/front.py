"""The service as one ASGI application, through its life: loading, ready and draining."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.protocols.errors import ApiError
from greenroom.serve.http.metrics import Metrics
from greenroom.serve.http.replies import json_response, refusal
from greenroom.serve.http.routes import create_app
from greenroom.serve.settings import HttpSettings

logger = logging.getLogger(__name__)

_LOADING_PATIENCE_SECONDS = 5  # enough for an ingress that restarts beside running replicas


class Front:
    """Starts to open its driver at once, on the running event loop. It needs no Ray."""

    def __init__(self, driver: Driver, settings: HttpSettings) -> None:
        self.driver = driver
        self._metrics = Metrics()
        self._is_draining = False
        self._exchanges: set[asyncio.Future[None]] = set()
        driver.watch = self._metrics.watch
        self.opening = asyncio.create_task(self._open(settings))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for event in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{event}.complete"})
        elif scope["type"] == "http":
            await (await self._app_for(scope))(scope, receive, send)

    async def drain(self, seconds: float) -> int:
        """Take no more work, and wait for what is under way. Returns how much was left."""
        self._is_draining = True
        if self._exchanges:
            await asyncio.wait(self._exchanges, timeout=seconds)
        return len(self._exchanges)

    async def close(self) -> None:
        self.opening.cancel()
        await self.driver.close()

    async def _open(self, settings: HttpSettings) -> ASGIApp:
        await self.driver.open()
        return create_app(
            self.driver,
            settings,
            health=self._health,
            metrics=partial(self._metrics.text, self.driver),
            on_response=self._note_response,
        )

    async def _app_for(self, scope: Scope) -> ASGIApp:
        asks_health = scope["path"].endswith("/health")
        if not self.opening.done() and not asks_health:
            await asyncio.wait([self.opening], timeout=_LOADING_PATIENCE_SECONDS)
        if not self.opening.done() or self.opening.exception():
            if asks_health:
                return json_response({"status": "loading"}, 503)
            return refusal(ApiError(503, "the model is loading"))
        if scope["method"] != "POST":
            return self.opening.result()
        if self._is_draining:
            return refusal(ApiError(503, "the server is shutting down"))
        return self._exchange

    async def _exchange(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._exchanges.add(ended := asyncio.Future[None]())
        try:
            await self.opening.result()(scope, receive, send)
        finally:
            self._exchanges.remove(ended)
            ended.set_result(None)

    async def _health(self) -> tuple[bool, Mapping[str, Any]]:
        replicas = {name: len(pool.members) for name, pool in self.driver.pools.items()}
        status = "ready" if all(replicas.values()) else "recovering"
        status = "draining" if self._is_draining else status
        return status == "ready", {"status": status, "replicas": replicas}

    def _note_response(self, route: str, status: int, trace: Trace) -> None:
        self._metrics.count_response(route, status, trace)
        seconds = sum(trace.seconds.values())
        logger.info("request %s: %s gave %d in %.3f s", trace.id, route, status, seconds)
