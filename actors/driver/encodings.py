"""Encoding media a part at a time, once for all who want it, and remembering the results."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from greenroom.actors.driver.replica import Parcel
from greenroom.pipeline.prompt.builder import Media

CACHE_BYTES = 256 << 20
# Enough to keep an encoder busy while the next picture is resized; more would only hold pixels.
_PICTURES_AN_ENCODER = 4

Encoder = Callable[[list[Parcel]], Awaitable[Parcel]]


@dataclass
class _Flight:
    """An encoding under way."""

    task: asyncio.Task[None]
    parts: list[asyncio.Future[Parcel]]
    waiters: int = 0


class Encodings:
    """Features stay where the encoder put them; the cache holds their references."""

    def __init__(self, max_bytes: int, encoders: int = 1) -> None:
        self.hits = self.misses = 0
        self._cache: LRUCache[bytes, list[Parcel]] = LRUCache(max_bytes, _size)
        self._held: dict[bytes, list[Parcel]] = {}
        self._holders: Counter[bytes] = Counter()
        self._flights: dict[bytes, _Flight] = {}
        self._turns = asyncio.Semaphore(_PICTURES_AN_ENCODER * encoders)

    async def encode(self, media: Media, encoder: Encoder) -> AsyncGenerator[Parcel]:
        """The features of each part, in order. The work stops when its last waiter leaves."""
        if known := self._cache.get(media.digest) or self._held.get(media.digest):
            self.hits += 1
            for parcel in known:
                yield parcel
            return

        self.misses += 1
        flight = self._flights.get(media.digest)
        if not flight or flight.task.done():  # one that failed is no use to who tries again
            flight = self._flights[media.digest] = self._start(media, encoder)
        flight.waiters += 1
        try:
            for part in flight.parts:
                either: list[asyncio.Future[Any]] = [part, flight.task]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not part.done():
                    flight.task.result()  # raises what ended it early
                yield part.result()
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                if self._flights.get(media.digest) is flight:
                    del self._flights[media.digest]

    @contextmanager
    def holding(self, digest: bytes) -> Iterator[None]:
        """Meanwhile these features stay once they are made, whatever the cache has room for."""
        self._holders += Counter([digest])
        if digest in self._cache:
            self._held[digest] = self._cache[digest]
        try:
            yield
        finally:
            self._holders -= Counter([digest])
            if digest not in self._holders:
                self._held.pop(digest, None)

    def forget(self, media: Iterable[Media]) -> None:
        for one in media:
            self._cache.pop(one.digest, None)
            self._held.pop(one.digest, None)

    def clear(self) -> None:
        self._cache.clear()
        self._held.clear()

    def _start(self, media: Media, encoder: Encoder) -> _Flight:
        parts = [asyncio.Future[Parcel]() for _ in range(media.parts)]
        return _Flight(asyncio.create_task(self._run(media, encoder, parts)), parts)

    async def _run(
        self, media: Media, encoder: Encoder, parts: list[asyncio.Future[Parcel]]
    ) -> None:
        endpoint, feeds = media.encoder.endpoint, media.feeds()

        def next_feed() -> Parcel:
            return Parcel.of({endpoint(port): array for port, array in next(feeds).items()})

        async with self._turns:
            for part in parts:
                feed = await asyncio.to_thread(next_feed)
                part.set_result(await encoder([feed]))
        self._remember(media.digest, [part.result() for part in parts])

    def _remember(self, digest: bytes, parts: list[Parcel]) -> None:
        if digest in self._holders:
            self._held[digest] = parts
        with suppress(ValueError):  # larger than the whole cache, as a long video may be
            self._cache[digest] = parts


def _size(parts: list[Parcel]) -> int:
    return sum(part.size for part in parts)
