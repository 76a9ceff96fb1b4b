"""The driver: every door's way to the components, whatever runs their replicas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, TypedDict, Unpack

from greenroom.actors.driver.answer import Answer
from greenroom.actors.driver.attempt import Attempt
from greenroom.actors.driver.encodings import CACHE_BYTES, Encodings
from greenroom.actors.driver.failover import Failover
from greenroom.actors.driver.pool import Pool
from greenroom.actors.driver.replica import Replica
from greenroom.actors.driver.trace import Trace
from greenroom.actors.identity import fingerprint
from greenroom.pipeline.decode.scheduler import MAX_QUEUED
from greenroom.pipeline.errors import OverloadedError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.holds import Hold
from greenroom.pipeline.package.spec import PipelineSpec
from greenroom.pipeline.prompt.builder import Prompt, PromptBuilder
from greenroom.pipeline.prompt.media.preprocessor import Preprocessor
from greenroom.pipeline.prompt.room import Room
from greenroom.pipeline.request import Conversation, Request, build_request
from greenroom.pipeline.results import Piece

logger = logging.getLogger(__name__)

Pieces = AsyncGenerator[Piece]


class DriverSettings(TypedDict, total=False):
    preprocessor: Preprocessor | None
    # For a door at which nobody watches the tokens come: how long they may wait in the decoder.
    flush_seconds: float | None


class Driver:
    """Lives on one event loop. Any number of requests may be in it at once."""

    builder: PromptBuilder

    def __init__(
        self,
        spec: PipelineSpec,
        replicas: Mapping[str, Iterable[Replica]],
        options: EngineOptions,
        **settings: Unpack[DriverSettings],
    ) -> None:
        self.spec = spec
        self.pools = {
            name: Pool(name, own, options.stuck_seconds) for name, own in replicas.items()
        }
        encoders = max(options.replicas_of(spec, name) or 1 for name in replicas)
        self.encodings = Encodings(CACHE_BYTES if options.cache else 0, encoders)
        self.requests = 0  # under way
        self.watch: Callable[[Pieces, Trace], Pieces] = lambda pieces, _: pieces  # every request
        self._options = options
        self._settings = settings
        self._failover = Failover()
        self._hold = Hold.of(spec)

    async def open(self) -> None:
        ours = await asyncio.to_thread(fingerprint, self.spec, self._options)
        openings = [asyncio.create_task(pool.open(ours)) for pool in self.pools.values()]
        try:
            preprocessor = self._settings.get("preprocessor")
            self.builder, _ = await asyncio.gather(
                asyncio.to_thread(PromptBuilder, self.spec, preprocessor), asyncio.gather(*openings)
            )
        finally:
            for opening in openings:
                opening.cancel()
        decoder = self.pools[self.spec.decoder_name].description
        self.builder.room = Room(decoder["context"], decoder["max_length"])

    async def close(self) -> None:
        self._hold.close()
        self.encodings.clear()
        await asyncio.gather(*(pool.close() for pool in self.pools.values()))

    def check_room(self) -> None:
        if self.requests >= MAX_QUEUED:
            raise OverloadedError(f"the queue is full: {MAX_QUEUED} requests are under way")

    def stream(
        self,
        conversation: Conversation | None,
        options: Mapping[str, Any],
        trace: Trace | None = None,
        *,
        flush_seconds: float | None = None,
    ) -> Pieces:
        prepare = partial(build_request, self.spec, self.builder, conversation, options)
        trace = trace or Trace()
        return self.watch(self._serve(prepare, trace, flush_seconds), trace)

    def serve(self, prepare: Callable[[], Request], trace: Trace | None = None) -> Pieces:
        """`prepare` runs on a thread, once the request has a place in the queue."""
        trace = trace or Trace()
        return self.watch(self._serve(prepare, trace), trace)

    async def encode(self, prompt: Prompt, trace: Trace) -> None:
        """Its media alone, for `encodings` to keep."""
        unanswered = Request(prompt, choices=[], stop=[], keep_special_tokens=False)
        async with aclosing(self._serve(lambda: unanswered, trace)) as pieces:
            async for _ in pieces:
                pass

    async def _serve(
        self, prepare: Callable[[], Request], trace: Trace, flush: float | None = None
    ) -> Pieces:
        self.check_room()
        arrival = time.perf_counter()
        self.requests += 1
        try:
            request = await asyncio.to_thread(prepare)
            prompt = request.prompt.salted(trace.cache_salt)
            self.builder.room.check(len(prompt.input_ids))
            for warning in prompt.warnings:
                logger.warning("%s", warning)
            trace.lap("prepare")

            answers = [
                Answer(request, index, self.builder.tokenizer, arrival)
                for index in range(len(request.choices))
            ]
            # A stop string is seen here, and until then the decoder would go on past it.
            flush = None if request.stop else flush or self._settings.get("flush_seconds")
            attempt = Attempt(self.spec, self.pools, self.encodings, prompt, answers, trace, flush)
            async with aclosing(self._failover.run(attempt.run, trace)) as pieces:
                async for piece in pieces:
                    if piece.result and request.check:
                        await asyncio.to_thread(request.check, piece.result.text)
                    yield piece
        finally:
            self.requests -= 1
