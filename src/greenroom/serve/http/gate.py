"""What every request passes before its route. It is plain ASGI, since each chunk passes it too."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.errors import OverloadedError
from greenroom.protocols.endpoints import ENDPOINTS
from greenroom.protocols.errors import ApiError
from greenroom.protocols.openai.transcriptions import UPLOADS
from greenroom.serve.http import pace
from greenroom.serve.http.access import Access
from greenroom.serve.http.queues import MAX_HELD_BYTES, Place, Queue
from greenroom.serve.http.replies import CLIENT_LEFT, refusal
from greenroom.serve.settings import HttpSettings

MAX_BODY_BYTES = 64 << 20
# A recording is kept on disk, so it has limits of its own: for one, and for all under way.
MAX_UPLOAD_BYTES, MAX_SPOOLED_BYTES = 2 << 30, 8 << 30

# Gets the route, the status and the trace of each request to the API, at its end.
Observer = Callable[[str, int, Trace], None]

_POSTS = (*ENDPOINTS, *UPLOADS)
_PUBLIC = re.compile(r"/?|/health|/openapi\.json|/page/(vendor/)?[\w.-]+")
_TAME_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)


@dataclass
class _Store:
    """Where the bodies of requests under way are kept. Sizes are in bytes."""

    is_disk: bool
    used: int = 0

    def check(self, size: int) -> None:
        if size > (largest := MAX_UPLOAD_BYTES if self.is_disk else MAX_BODY_BYTES):
            message = f"the body is larger than the limit of {largest >> 20} MiB"
            raise ApiError(413, message, code="request_too_large")
        if self.used > (capacity := MAX_SPOOLED_BYTES if self.is_disk else MAX_HELD_BYTES):
            raise OverloadedError(f"the requests under way hold {capacity >> 20} MiB")


class Gate:
    """Leaves the request's `trace` and `place` in its state, where a reply may leave a `status`."""

    def __init__(
        self, app: ASGIApp, settings: HttpSettings, entrance: Queue, observer: Observer | None
    ) -> None:
        self._app = app
        self._access = Access(settings)
        self._observer = observer
        self._entrance = entrance
        self._memory, self._disk = _Store(is_disk=False), _Store(is_disk=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"].removeprefix(scope.get("root_path", ""))
        given_id = headers.get("x-request-id", "")
        trace = Trace(id=given_id) if _TAME_ID.fullmatch(given_id) else Trace()
        state = scope["state"] = {**scope.get("state", {}), "trace": trace}
        own = [(name, trace.id.encode()) for name in (b"x-request-id", b"request-id")]
        own.append((b"x-content-type-options", b"nosniff"))
        patience, receive = pace.Patience(), partial(_next_message, receive)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                message["headers"] = [*message["headers"], *own]
            try:
                await patience.deliver(message, send)
            except TimeoutError:
                state["status"] = 408
                raise ClientDisconnect from None

        try:
            if path != "/health":  # a probe comes from elsewhere, and has no key
                self._access.check_source(scope, headers)
            if not _PUBLIC.fullmatch(path):
                self._access.check_key(headers)
            if scope["method"] == "POST":
                store = self._disk if path in UPLOADS else self._memory
                with self._admitted(headers, receive, store) as (state["place"], limited):
                    await self._app(scope, limited, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:  # none may escape to a log, as it may quote a prompt
            reply = refusal(ApiError.of(error), scope)
            if "status" not in state:
                with suppress(ClientDisconnect):
                    await reply(scope, receive, send_with_id)
        finally:
            if self._observer and (path.startswith("/v1/") or path in _POSTS):
                route = getattr(scope.get("route"), "path", path if path in _POSTS else "other")
                self._observer(route, state.get("status", CLIENT_LEFT), trace)

    @contextmanager
    def _admitted(
        self, headers: Headers, receive: Receive, store: _Store
    ) -> Iterator[tuple[Place, Receive]]:
        """A place in the queue, and a way to the body that keeps to the limits."""
        size, is_whole, patience = 0, False, pace.Patience()

        async def limited() -> Message:
            nonlocal size, is_whole
            if is_whole:
                return await receive()
            try:
                message = await patience.wait_for(receive())
            except TimeoutError:
                least = f"{pace.MIN_BYTES_A_SECOND >> 10} KiB a second"
                raise ApiError(408, f"the body stalled, or came at less than {least}") from None
            count, is_whole = len(message.get("body", b"")), not message.get("more_body")
            patience.earn(count)
            size, store.used = size + count, store.used + count
            place.body_bytes = 0 if store.is_disk else size
            store.check(size)
            return message

        if (declared := headers.get("content-length", "")).isdecimal():
            store.check(int(declared[:20]))
        place = Place(self._entrance)
        try:
            yield place, limited
        finally:
            place.leave()
            store.used -= size


async def _next_message(receive: Receive) -> Message:
    """Ray Serve cancels its call for more of the body when a client hangs up, and raises that."""
    try:
        return await receive()
    except Exception:
        return {"type": "http.disconnect"}
