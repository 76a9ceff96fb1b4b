"""Keeping clients' caches apart, since a hit tells whoever guesses a prompt that it was sent."""

import hashlib
import secrets

from pydantic_core import to_json
from starlette.requests import Request

from greenroom.protocols.parameters import caller_names
from greenroom.serve.http.access import keys_in
from greenroom.serve.http.addresses import is_forwarded


def cache_salt(request: Request, body: object) -> bytes:
    """The same for two requests only if nothing tells their senders apart."""
    names = caller_names(body)
    if request.client is None and not any(names):
        return secrets.token_bytes()  # it could be anyone
    # A client on loopback can claim any address, and must not pass for the one that has it.
    address = request.client and (request.client.host, is_forwarded(request.scope))
    sender = to_json([keys_in(request.headers), address, names], bytes_mode="hex")
    return hashlib.sha256(sender).digest()
