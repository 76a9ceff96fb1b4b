"""Fetching a request's media, from the hosts that the operator lists and no other."""

import asyncio
from collections.abc import Sequence

import aiohttp
from yarl import URL  # aiohttp's own parser, so the host that is checked is the one that is reached

from greenroom.pipeline.errors import InputError

MAX_FETCHED_BYTES = 64 << 20
MAX_FETCH_SECONDS = 30
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class Fetcher:
    """A host is `name`, `*.name` or either with `:port`. Without a port, any is allowed."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = [(URL(f"//{host.removeprefix('*.')}"), host[0] == "*") for host in hosts]

    async def fetch(self, address: str) -> bytes:
        try:
            url = self.checked(URL(address))
            async with (
                asyncio.timeout(MAX_FETCH_SECONDS),
                aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session,
            ):
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS:
                            return await _content(response)
                        url = self.checked(url.join(URL(response.headers.get("location", ""))))
        except InputError:
            raise
        except TimeoutError:
            raise InputError(f"it was not fetched within {MAX_FETCH_SECONDS} s") from None
        except ValueError:
            raise InputError("its URL is not valid") from None
        except aiohttp.ClientError as error:  # whose text may quote what the host sent
            raise InputError(f"it could not be fetched: {type(error).__name__}") from None
        raise InputError(f"it redirects more than {MAX_REDIRECTS} times")

    def checked(self, url: URL) -> URL:
        name = url.raw_host
        if url.scheme not in ("http", "https") or not name:
            raise InputError("its URL must start with data:, https: or http:; no files are read")
        for listed, is_wild in self._hosts:
            fits = name.endswith(f".{listed.raw_host}") if is_wild else name == listed.raw_host
            if fits and listed.explicit_port in (None, url.port):
                return url
        ways = "send it as a data: URL, or list the host with --media-host"
        raise InputError(f"this server fetches nothing from {name[:200]}:{url.port}; {ways}")


async def _content(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise InputError(f"{response.url.host} answered with status {response.status}")
    content = bytearray()
    async for part in response.content.iter_any():
        content += part
        if max(len(content), response.content_length or 0) > MAX_FETCHED_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_FETCHED_BYTES >> 20} MiB")
    return bytes(content)
