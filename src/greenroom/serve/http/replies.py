"""Sending an answer, whole or as events, for as long as its client is there."""

import asyncio
import json
import re
from collections.abc import Mapping
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from greenroom.actors.driver.trace import Trace
from greenroom.protocols.anthropic.errors import anthropic_error
from greenroom.protocols.endpoints import MESSAGES
from greenroom.protocols.errors import ApiError, Json
from greenroom.protocols.exchange import Exchange

CLIENT_LEFT = 499  # never sent, only counted

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
# In ASCII, since clients split events at whatever their language takes for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Reply(Response):
    """Nothing is sent before the first chunk, so that errors until then get their own status."""

    def __init__(self, exchange: Exchange, trace: Trace) -> None:
        super().__init__()
        self._exchange = exchange
        self._trace = trace
        self._is_complete = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._send_events if self._exchange.streams else self._send_whole
        sending = asyncio.create_task(answer(scope, receive, send))
        watching = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, watching], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() or self._is_complete:
                await sending
        finally:
            watching.cancel()
            if sending.cancel():
                scope["state"]["status"] = CLIENT_LEFT
                await asyncio.wait([sending])

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._exchange.whole()
        stages = self._trace.seconds.items()
        timings = (f"{re.sub('[^A-Za-z0-9_]', '_', name)};dur={s * 1000:.1f}" for name, s in stages)
        headers = {"server-timing": ", ".join(timings)}
        self._is_complete = True
        if isinstance(answer, str):
            await PlainTextResponse(answer, headers=headers)(scope, receive, send)
        else:
            await json_response(answer, headers=headers)(scope, receive, send)

    async def _send_events(self, scope: Scope, _: Receive, send: Send) -> None:
        exchange = self._exchange

        async def send_event(chunk: Json) -> None:
            name = f"event: {chunk['type']}\n" if exchange.names_events else ""
            body = f"{name}data: {_encode(chunk)}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with aclosing(exchange.chunks()) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await send_event(first)
            try:
                async for chunk in chunks:
                    await send_event(chunk)
            except ClientDisconnect:
                raise
            except Exception as error:
                failure = ApiError.of(error)
                scope["state"]["status"] = failure.status
                await send_event(exchange.failure(failure))
        self._is_complete = True
        end = b"" if exchange.names_events else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": end, "more_body": False})


def json_response(
    body: Mapping[str, object], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(dict(body)), status, headers, "application/json")


def refusal(error: ApiError, scope: Scope) -> Response:
    """Clients repeat any request that got a 5xx, unless they are told not to."""
    headers = {"retry-after": "1"} if error.retryable else {"x-should-retry": "false"}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    is_anthropic = MESSAGES in scope["path"] or "anthropic-version" in Headers(scope=scope)
    return json_response(
        anthropic_error(error) if is_anthropic else error.body, error.status, headers
    )


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
