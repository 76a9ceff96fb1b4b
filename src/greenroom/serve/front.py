"""The service as one ASGI application, through its life: loading, ready and draining."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from greenroom.actors.driver.driver import Driver, Pieces
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.errors import FaultError, GreenroomError, UnavailableError, one_line
from greenroom.protocols.errors import ApiError
from greenroom.serve.config import ModelConfig
from greenroom.serve.http.catalog import Catalog, ServedModel
from greenroom.serve.http.metrics import Metrics
from greenroom.serve.http.replies import refusal
from greenroom.serve.http.routes import create_app
from greenroom.serve.http.threads import let_tasks_choose_threads, use_threads
from greenroom.serve.lineup import none_loads
from greenroom.serve.settings import HttpSettings

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 60, 3600


class Front:
    """Starts to load its models at once, on the running event loop. It needs no Ray.

    `new_driver` is given a served name, and may block. `opening` ends when every model has loaded
    or failed, with the names of those that have loaded, and fails if there are none.
    """

    def __init__(
        self,
        models: Sequence[ModelConfig],
        settings: HttpSettings,
        new_driver: Callable[[str], Driver],
    ) -> None:
        let_tasks_choose_threads()
        self._catalog = Catalog(models, settings)
        self._metrics = Metrics(self._catalog.models)
        self._app = create_app(
            self._catalog,
            settings,
            health=self._health,
            metrics=self._metrics.text,
            on_response=self._note_response,
        )
        self._is_draining = False
        self._exchanges: set[asyncio.Future[None]] = set()
        self._drivers: list[Driver] = []
        self._new_driver = new_driver
        self._retries: list[asyncio.Task[None]] = []
        self.opening = asyncio.create_task(self._open())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for event in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{event}.complete"})
        elif scope["type"] == "http":
            app = self._exchange if scope["method"] == "POST" else self._app
            await app(scope, receive, send)

    async def drain(self, seconds: float) -> int:
        """Take no more work, and wait for what is under way. Returns how much was left."""
        self._is_draining = True
        if self._exchanges:
            await asyncio.wait(self._exchanges, timeout=seconds)
        return len(self._exchanges)

    async def close(self) -> None:
        for task in (self.opening, *self._retries):
            task.cancel()
        await asyncio.gather(*(driver.close() for driver in self._drivers))

    async def _open(self) -> list[str]:
        models = self._catalog.models
        await asyncio.gather(*map(self._load, models))
        failures = {model.name: model.failure for model in models if model.failure}
        if len(failures) == len(models):
            raise none_loads(failures)
        self._retries = [asyncio.create_task(self._retry(one)) for one in models if one.failure]
        return [name for model in models if not model.failure for name in model.names]

    async def _load(self, model: ServedModel) -> None:
        use_threads(model.threads)
        driver = None
        try:
            self._drivers.append(driver := await asyncio.to_thread(self._new_driver, model.name))
            driver.watch = partial(self._watch, model.name)
            await driver.open()
            model.serve(driver)
        except Exception as error:
            if self._catalog.only:
                raise
            cause = str(error) if isinstance(error, GreenroomError) else one_line(error)
            if not model.failure:
                logger.warning("%s is not served: %s", model.name, cause)
            model.fail(GreenroomError(cause))  # without the traceback, which holds what had loaded
            if driver:
                self._drivers.remove(driver)
                await driver.close()

    async def _retry(self, model: ServedModel) -> None:
        """Memory may have come free, or a new deployment's replicas replaced the old ones."""
        pause = _RETRY_SECONDS
        while model.failure:
            await asyncio.sleep(pause)
            await self._load(model)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _watch(self, model: str, pieces: Pieces, trace: Trace) -> Pieces:
        try:
            async with aclosing(self._metrics.watch(trace.model or model, pieces)) as watched:
                async for piece in watched:
                    yield piece
        except (UnavailableError, FaultError) as error:
            raise error if self._catalog.only else type(error)(f"{model}: {error}") from None

    async def _exchange(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_draining:
            reply = refusal(ApiError(503, "the server is shutting down"), scope)
            return await reply(scope, receive, send)
        self._exchanges.add(ended := asyncio.Future[None]())
        try:
            await self._app(scope, receive, send)
        finally:
            self._exchanges.remove(ended)
            ended.set_result(None)

    async def _health(self) -> tuple[bool, Mapping[str, Any]]:
        """A probe must not take a server away from its working models because another is down."""
        models = self._catalog.models
        states = {model.status for model in models}
        if self._is_draining:
            status = "draining"
        elif "ready" in states and "loading" not in states:
            status = "ready" if len(states) == 1 else "degraded"
        else:
            status = next(state for state in ("loading", "recovering", "failed") if state in states)
        each = {one.name: {"status": one.status, "replicas": one.replicas} for one in models}
        details = {"replicas": models[0].replicas} if self._catalog.only else {"models": each}
        return status in ("ready", "degraded"), {"status": status, **details}

    def _note_response(self, route: str, status: int, trace: Trace) -> None:
        if self._catalog.only:  # also of a request that was refused unread
            trace.model = trace.model or self._catalog.only.name
        self._metrics.count_response(route, status, trace)
        seconds = sum(trace.seconds.values())
        logger.info("request %s: %s gave %d in %.3f s", trace.id, route, status, seconds)
