"""A server's models, and the way from the name in a request to the service that answers it."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.requests import Request

from greenroom.actors.driver.driver import Driver
from greenroom.pipeline.errors import GreenroomError
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.service import Service
from greenroom.serve.config import ModelConfig
from greenroom.serve.http.fetcher import Fetcher
from greenroom.serve.http.queues import Queue
from greenroom.serve.http.threads import use_threads
from greenroom.serve.settings import HttpSettings

_LOADING_PATIENCE_SECONDS = 5  # enough for an ingress that restarts beside running replicas
_MOST_ARRIVALS = 4096  # requests whose bodies have yet to name one of several models


class ServedModel:
    """It is loading until it is told to `serve` or to `fail`."""

    def __init__(self, config: ModelConfig, settings: HttpSettings, share: float) -> None:
        self.name, self.names = config.served_name, config.names
        title = "the queue" if share == 1 else f"the queue of {self.name}"
        self.queue = Queue(title, config.max_queue, share)
        self.threads = ThreadPoolExecutor()
        self.driver: Driver | None = None
        self.service: Service | None = None
        self.failure: GreenroomError | None = None
        self._fetch = Fetcher(settings.media_hosts).fetch
        self._has_settled = asyncio.Event()

    def serve(self, driver: Driver) -> None:
        """The driver is open, on the event loop that serves the requests."""
        self.driver, self.service = driver, Service(driver, self.name, self._fetch)
        self.failure = None
        self._has_settled.set()

    def fail(self, failure: GreenroomError) -> None:
        self.failure = failure
        self._has_settled.set()

    @property
    def replicas(self) -> dict[str, int]:
        pools = self.driver.pools if self.driver else {}
        return {component: len(pool.members) for component, pool in pools.items()}

    @property
    def status(self) -> str:
        if not self.driver:
            return "failed" if self.failure else "loading"
        return "ready" if all(self.replicas.values()) else "recovering"

    async def loaded(self) -> Service:
        if not self._has_settled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_settled.wait(), _LOADING_PATIENCE_SECONDS)
        if self.service:
            return self.service
        if not self.failure:
            raise ApiError(503, f"the model {self.name} is loading")
        problem = f"the model {self.name} failed to load: {self.failure}"
        refusal = ApiError(503, problem, param="model", code="model_failed")
        refusal.retryable = False
        raise refusal


class Catalog:
    def __init__(self, configs: Sequence[ModelConfig], settings: HttpSettings) -> None:
        self.models = [ServedModel(config, settings, 1 / len(configs)) for config in configs]
        self.by_name = {name: model for model in self.models for name in model.names}
        self.only = self.models[0] if len(self.models) == 1 else None
        # With one model, a request can be refused before its body is read.
        self.entrance = self.only.queue if self.only else Queue("the server", _MOST_ARRIVALS)

    async def service_for(self, request: Request, body: object) -> Service:
        """Of the `model` in a POST's body. The request takes a place in that model's queue."""
        model = self._find(name := body.get("model") if isinstance(body, Mapping) else None)
        request.state.trace.model = name if name in model.names else model.name
        request.state.place.move_to(model.queue)
        use_threads(model.threads)
        return await model.loaded()

    async def card(self, name: str) -> Json:
        return (await self._find(name).loaded()).model(name)

    async def tokenizer_info(self, name: str | None) -> Json:
        return (await self._find(name).loaded()).tokenizer_info(name)

    async def cards(self) -> list[Json]:
        """Of the models that have loaded."""
        if not any(model.service for model in self.models):
            await min(self.models, key=lambda model: bool(model.failure)).loaded()
        return [model.service.model(name) for name, model in self.by_name.items() if model.service]

    def _find(self, name: object) -> ServedModel:
        is_given = isinstance(name, str) and name
        if model := self.by_name.get(str(name)) if is_given else self.only:
            return model
        known = f"this server has {', '.join(map(repr, self.by_name))}"
        if is_given:
            problem = f"there is no model {str(name)[:200]!r}; {known}"
            raise ApiError(404, problem, param="model", code="model_not_found")
        problem = f"model: name one; {known}"
        raise ApiError(400, problem, param="model", code="missing_required_parameter")
