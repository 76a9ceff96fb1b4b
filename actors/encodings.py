"""Encoding media a part at a time, once for all who want it, and remembering the results."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass, field

from greenroom.actors.replica import Parcel, Replica
from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.builder import Media

CACHE_BYTES = 256 << 20
# Enough to keep an encoder busy while the next picture is resized; more would only hold pixels.
_PICTURES_AT_ONCE = 4


@dataclass
class _Flight:
    """An encoding under way."""

    feeds: Iterator[Tensors]
    parts: list[Parcel] = field(default_factory=list)
    waiters: int = 0
    next_part: asyncio.Task[None] | None = None


class Encodings:
    """Features stay where the encoder put them; the cache holds their references."""

    def __init__(self, replicas: Mapping[str, Replica], max_bytes: int) -> None:
        self.cached_bytes = 0
        self._replicas = replicas
        self._max_bytes = max_bytes
        self._cache: OrderedDict[bytes, list[Parcel]] = OrderedDict()
        self._flights: dict[bytes, _Flight] = {}
        self._turns = asyncio.Semaphore(_PICTURES_AT_ONCE)

    async def encode(self, media: Media) -> AsyncGenerator[Parcel]:
        """The features of each part, in order. The work stops when the last waiter leaves."""
        if (parts := self._cached(media)) is None:
            async with self._turns:
                if (parts := self._cached(media)) is None:  # or it came while we waited
                    flight = self._flights.setdefault(media.digest, _Flight(media.feeds()))
                    flight.waiters += 1
                    try:
                        for number in range(media.parts):
                            yield await self._part(media, flight, number)
                    finally:
                        self._leave(media, flight)
                    return
        for part in parts:
            yield part

    def _cached(self, media: Media) -> list[Parcel] | None:
        if media.digest in self._cache:
            self._cache.move_to_end(media.digest)
        return self._cache.get(media.digest)

    async def _part(self, media: Media, flight: _Flight, number: int) -> Parcel:
        if number == len(flight.parts):
            flight.next_part = flight.next_part or asyncio.create_task(self._run(media, flight))
            await asyncio.shield(flight.next_part)
        return flight.parts[number]

    async def _run(self, media: Media, flight: _Flight) -> None:
        encoder = media.encoder

        def next_feed() -> Parcel:
            return Parcel.of({encoder.endpoint(p): a for p, a in next(flight.feeds).items()})

        feed = await asyncio.to_thread(next_feed)
        flight.parts.append(await self._replicas[encoder.name].run({"tokens": []}, [feed]))
        flight.next_part = None
        if len(flight.parts) == media.parts:
            self._remember(media.digest, flight.parts)

    def _leave(self, media: Media, flight: _Flight) -> None:
        flight.waiters -= 1
        if not flight.waiters:
            del self._flights[media.digest]
            if flight.next_part:
                flight.next_part.cancel()

    def _remember(self, digest: bytes, parts: list[Parcel]) -> None:
        self._cache[digest] = parts
        self.cached_bytes += sum(part.size for part in parts)
        while self.cached_bytes > self._max_bytes:
            _, evicted = self._cache.popitem(last=False)
            self.cached_bytes -= sum(part.size for part in evicted)
