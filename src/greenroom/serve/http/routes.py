"""The HTTP application over a catalog of models. It needs no Ray, so any ASGI server can run it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from greenroom.actors.driver.trace import Trace
from greenroom.protocols.endpoints import ENDPOINTS
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.openai.transcriptions import LIST_FIELDS, UPLOADS
from greenroom.protocols.service import Service
from greenroom.serve.http.bodies import read_form, read_json
from greenroom.serve.http.catalog import Catalog
from greenroom.serve.http.gate import Gate, Observer
from greenroom.serve.http.openapi import describe
from greenroom.serve.http.page_files import add_page
from greenroom.serve.http.privacy import cache_salt
from greenroom.serve.http.replies import Reply, json_response, refusal
from greenroom.serve.settings import HttpSettings

_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def create_app(
    catalog: Catalog,
    settings: HttpSettings,
    *,
    health: Callable[[], Awaitable[tuple[bool, Mapping[str, Any]]]] | None = None,
    metrics: Callable[[], Awaitable[bytes]] | None = None,
    on_response: Observer | None = None,
) -> FastAPI:
    """`health` gives whether the server is ready, and a report; `metrics`, Prometheus' text."""
    # FastAPI's pages about the API load their scripts from other hosts.
    app = FastAPI(title="greenroom", docs_url=None, redoc_url=None, redirect_slashes=False)
    _add_endpoints(app, catalog, settings)
    if settings.page:
        add_page(app)

    @app.get("/health")
    async def report_health() -> Response:
        is_ready, report = await health() if health else (True, {"status": "ready"})
        return json_response(report, 200 if is_ready else 503)

    if metrics:

        @app.get("/metrics", response_class=Response)
        async def report_metrics() -> Response:
            return Response(await metrics(), media_type=_PROMETHEUS)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        problem = ApiError(error.status_code, error.detail)
        if error.status_code in (404, 405):
            code = "unknown_url" if error.status_code == 404 else None
            problem = ApiError(error.status_code, _no_such_route(app, request), code=code)
        response = refusal(problem, request.scope)
        response.headers.update(error.headers or {})
        return response

    app.add_middleware(Gate, settings=settings, entrance=catalog.entrance, observer=on_response)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[
                "retry-after",
                "server-timing",
                "request-id",
                "x-request-id",
                "x-should-retry",
            ],
        )
    describe(app, settings, list(catalog.by_name))
    return app


def _no_such_route(app: FastAPI, request: Request) -> str:
    paths = app.openapi()["paths"]
    known = ", ".join(f"{method.upper()} {path}" for path in paths for method in paths[path])
    return f"there is no {request.method[:20]} {request.scope['path'][:200]}; there are {known}"


def _add_endpoints(app: FastAPI, catalog: Catalog, settings: HttpSettings) -> None:
    """The service checks the bodies, as it does for batches, so FastAPI does not see them."""

    async def admit(request: Request, body: object) -> tuple[Service, Trace]:
        service, trace = await catalog.service_for(request, body), request.state.trace
        if not settings.share_cache:
            trace.cache_salt = cache_salt(request, body)
        return service, trace

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": await catalog.cards()})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(await catalog.card(name))

    @app.get("/tokenizer_info")
    async def describe_tokenizer(model: str | None = None) -> Response:
        return json_response(await catalog.tokenizer_info(model))

    def add(url: str) -> None:
        @app.post(url)
        async def answer(request: Request) -> Response:
            service, trace = await admit(request, body := await read_json(request))
            return Reply(service.begin(url, body, trace), trace)

    def add_upload(url: str) -> None:
        @app.post(url)
        async def listen(request: Request, form: Annotated[Json, Depends(_form)]) -> Response:
            service, trace = await admit(request, form)
            return Reply(service.transcription(url, form, trace), trace)

    for url in ENDPOINTS:
        add(url)
    for url in UPLOADS:
        add_upload(url)


async def _form(request: Request) -> AsyncIterator[Json]:
    """FastAPI ends a dependency once the reply is sent, and so the file lasts until then."""
    async with read_form(request, LIST_FIELDS) as form:
        yield form
