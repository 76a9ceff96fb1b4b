"""Who may call. A server on a laptop is in reach of every page that its browser opens."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from greenroom.protocols.errors import ApiError
from greenroom.serve.http.addresses import is_from_this_machine, is_loopback
from greenroom.serve.settings import WAYS_TO_SERVE_OTHERS, HttpSettings


class Access:
    def __init__(self, settings: HttpSettings) -> None:
        self._key = settings.api_key and settings.api_key.get_secret_value().encode()
        self._origins = settings.allowed_origins
        self._names = {urlsplit(origin).hostname for origin in self._origins}
        self._is_for_this_machine = settings.is_for_this_machine

    def check_source(self, scope: Scope, headers: Headers) -> None:
        if self._is_for_this_machine and not is_from_this_machine(scope):
            message = f"this server answers only clients on loopback: {WAYS_TO_SERVE_OTHERS}"
            raise ApiError(403, message, code="address_not_allowed")

        # A page can point its own site's name at 127.0.0.1, and so be of the same origin.
        host = headers.get("host", "localhost").lower()
        if self._is_for_this_machine and not self._is_own(host):
            way = "set an API key, or allow its origin"
            raise ApiError(403, f"to be reached as {host[:200]!r}, {way}", code="host_not_allowed")

        # A browser sends a form to any origin without asking, but says where it comes from.
        origin = headers.get("origin", "").lower()
        is_same = origin.partition("://")[2] == host
        is_same |= headers.get("sec-fetch-site") == "same-origin"  # a proxy may rewrite the host
        if origin and not is_same and origin not in self._origins:
            message = f"pages from {origin[:200]!r} may not call this server"
            raise ApiError(403, message, code="origin_not_allowed")

    def check_key(self, headers: Headers) -> None:
        given = keys_in(headers)
        if self._key and not any(secrets.compare_digest(key, self._key) for key in given):
            ways = "Authorization: Bearer, or X-Api-Key"
            problem = "the API key is wrong" if given else f"send an API key: {ways}"
            raise ApiError(401, problem, code="invalid_api_key")

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in self._names


def keys_in(headers: Headers) -> list[bytes]:
    """OpenAI's header and Anthropic's. A client may fill both, one with another service's key."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip().encode("latin-1") for key in keys if key.strip()]
