"""Where a request comes from."""

import ipaddress

from starlette.datastructures import Headers
from starlette.types import Scope


def is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_from_this_machine(scope: Scope) -> bool:
    """A forwarded address is only a claim, so the socket that took it must be on loopback too."""
    ends = ["client", "server"] if is_forwarded(scope) else ["client"]
    return all(scope.get(end) and is_loopback(scope[end][0]) for end in ends)


def is_forwarded(scope: Scope) -> bool:
    """If so, and it trusts the peer, uvicorn has put that header's address in the peer's place."""
    return "x-forwarded-for" in Headers(scope=scope)
