"""The decoder's actor. It owns messages and lifetime; the loop runs on a thread of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import asdict

from greenroom.actors import wire
from greenroom.actors.notices import with_warnings
from greenroom.pipeline.backends.select import open_decoder, open_session
from greenroom.pipeline.decode.grammar import Constraints
from greenroom.pipeline.decode.inputs import LocalSource, SequenceInputs, routed_rows
from greenroom.pipeline.decode.loop import DecodeLoop, Job, Source, Update
from greenroom.pipeline.decode.sampler import Sampler
from greenroom.pipeline.decode.scheduler import Sequence
from greenroom.pipeline.decode.settings import Sampling
from greenroom.pipeline.decode.thread import LoopThread
from greenroom.pipeline.errors import GreenroomError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.fingerprint import short_hash, weights_fingerprint
from greenroom.pipeline.package.spec import PipelineSpec

logger = logging.getLogger(__name__)


class DecoderActor:
    _thread: LoopThread

    def __init__(self, spec: PipelineSpec, name: str, options: EngineOptions) -> None:
        self._spec = spec
        self._options = options
        self._constraints = Constraints(spec)

    async def open(self, _: bytes) -> bytes:
        return await asyncio.to_thread(with_warnings, self._open, self._options)

    async def generate(self, message: bytes, *parcels: bytes) -> AsyncIterator[bytes]:
        """Streams updates. Closing or cancelling the stream frees the request's pages."""
        updates: asyncio.Queue[Update | GreenroomError] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def send(update: Update | GreenroomError) -> None:
            event_loop.call_soon_threadsafe(updates.put_nowait, update)

        job = Job(*await asyncio.to_thread(self._prepare, message, parcels), send)
        self._thread.submit(lambda loop: loop.add(job))
        try:
            while True:
                if isinstance(update := await updates.get(), GreenroomError):
                    raise update
                yield wire.pack(vars(update))
                if update.finish_reason:
                    return
        finally:
            self._thread.submit(lambda loop: loop.cancel(job.sequence.id))

    async def supply(self, message: bytes, *parcels: bytes) -> bytes:
        """The routed inputs of a request's latest token."""
        request_id = wire.unpack(message)["id"]
        rows = routed_rows(self._spec, wire.unpack_tensors(self._spec, parcels), 1)
        self._thread.submit(lambda loop: loop.supply(request_id, rows))
        return wire.pack({})

    async def stats(self, _: bytes) -> bytes:
        answer: Future[wire.Message] = Future()
        answer.set_running_or_notify_cancel()
        self._thread.submit(lambda loop: answer.set_result(_stats(loop)))
        return wire.pack(await asyncio.wrap_future(answer))

    async def close(self, _: bytes) -> bytes:
        if hasattr(self, "_thread"):
            self._thread.close()
        return wire.pack({})

    def _open(self) -> wire.Message:
        spec, options = self._spec, self._options
        opened = open_decoder(spec, options)
        decoder = opened.component
        if opened.declined:
            logger.warning("%s runs on ort: %s", spec.decoder_name, opened.declined)
        source = None if decoder.embeds_tokens else self._open_source()
        loop = DecodeLoop(decoder, source, share_prefixes=options.cache)
        self._thread = LoopThread(loop)
        precisions = [options.for_component(name).precision for name in spec.components]
        return {
            **asdict(decoder.engine),
            "context": decoder.limits.context,
            "max_length": loop.scheduler.max_length,
            "routes_steps": options.route_steps and source is not None,
            "fingerprint": short_hash(weights_fingerprint(spec), precisions),
        }

    def _open_source(self) -> Source | None:
        spec = self._spec
        if not spec.per_token_inputs(spec.decoder):
            return None
        if self._options.route_steps:
            return lambda token, held: None
        opened = {c.name: open_session(spec, c, self._options) for c in spec.step_components}
        return LocalSource(spec, {name: session.component for name, session in opened.items()})

    def _prepare(
        self, message: bytes, parcels: tuple[bytes, ...]
    ) -> tuple[Sequence, Sampler, SequenceInputs]:
        request, spec = wire.unpack(message), self._spec
        tokens, settings = request["tokens"], Sampling.model_construct(**request["sampling"])
        constraint = None if settings.grammar is None else self._constraints.start(settings.grammar)
        return (
            Sequence(request["id"], tokens, len(tokens), request["content_hashes"]),
            Sampler(settings, tokens, list(spec.placeholders.values()), constraint),
            SequenceInputs(
                spec,
                wire.unpack_tensors(self._spec, parcels),
                len(tokens),
                request.get("positions"),
            ),
        )


def _stats(loop: DecodeLoop) -> wire.Message:
    scheduler = loop.scheduler
    return {
        "running": len(scheduler.running),
        "waiting": len(scheduler.waiting),
        "preemptions": scheduler.preemptions,
        "pages": scheduler.pool.size,
        "pages_held": len(scheduler.pool.holders),
        "pages_cached": len(scheduler.pool.idle),
    }
