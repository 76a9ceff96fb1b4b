"""The decoder's actor. It owns messages and lifetime; the loop runs on a thread of its own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import asdict
from typing import TYPE_CHECKING

from greenroom.actors import wire
from greenroom.actors.base import Actor
from greenroom.pipeline.backends.select import open_decoder, open_session
from greenroom.pipeline.backends.stages.fitting import require_cuts
from greenroom.pipeline.decode.aligner import Aligner
from greenroom.pipeline.decode.inputs import LocalSource, SequenceInputs, routed_rows
from greenroom.pipeline.decode.job import Job, Update
from greenroom.pipeline.decode.loop import DecodeLoop, Source
from greenroom.pipeline.decode.sampling.grammar import Constraints
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.decode.speculation.choice import open_speculator
from greenroom.pipeline.decode.thread import LoopThread
from greenroom.pipeline.errors import GreenroomError
from greenroom.pipeline.package.alignment import Alignment

if TYPE_CHECKING:
    from greenroom.actors.stages import RayUpstream

logger = logging.getLogger(__name__)


class DecoderActor(Actor):
    _thread: LoopThread
    _constraints: Constraints
    _upstream: "RayUpstream | None" = None

    async def generate(self, message: bytes, *parcels: bytes) -> AsyncIterator[bytes]:
        """Streams updates. Closing or cancelling the stream frees the request's pages."""
        self._require_open()
        updates: asyncio.Queue[Update | GreenroomError] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def send(update: Update | GreenroomError) -> None:
            event_loop.call_soon_threadsafe(updates.put_nowait, update)

        order = wire.unpack(message)
        job = await asyncio.to_thread(self._prepare, order, parcels, send)
        self._thread.submit(lambda loop: loop.add(job))
        request, sent, ending = order["request"], len(order["generated"]), "cancelled"
        begins = "request %s: decoding after %d prompt tokens and %d generated"
        logger.info(begins, request, len(order["tokens"]), sent)
        try:
            while True:
                if isinstance(update := await updates.get(), GreenroomError):
                    ending = type(update).__name__  # its text may quote the request
                    raise update
                sent, ending = sent + len(update.tokens), update.finish_reason or ending
                if update.finish_reason and job.aligner:
                    answer = range(job.sequence.prompt_len, len(job.sequence.tokens))
                    update.token_ends = await asyncio.to_thread(job.aligner.ends, answer)
                yield wire.pack(vars(update))
                if update.finish_reason:
                    return
        finally:
            self._thread.submit(lambda loop: loop.cancel(job.sequence.id))
            logger.info("request %s: ended at %d tokens (%s)", request, sent, ending)

    async def supply(self, message: bytes, *parcels: bytes) -> bytes:
        """The routed inputs of a request's latest token."""
        self._require_open()
        request_id = wire.unpack(message)["id"]
        rows = routed_rows(self._spec, wire.unpack_tensors(self._spec, parcels), 1)
        self._thread.submit(lambda loop: loop.supply(request_id, rows))
        return wire.pack({})

    async def stats(self, _: bytes) -> bytes:
        self._require_open()
        if self._upstream:
            await self._upstream.check()
        answer: Future[wire.Message] = Future()
        answer.set_running_or_notify_cancel()
        self._thread.submit(lambda loop: answer.set_result(_stats(loop)))
        return wire.pack(await asyncio.wrap_future(answer))

    async def close(self, _: bytes) -> bytes:
        closed = await super().close(_)  # which waits for an opening that is under way
        if hasattr(self, "_thread"):
            self._thread.close()
        return closed

    def _open(self) -> wire.Message:
        spec, options = self._spec, self._options
        if options.stage_count > 1 and not options.in_process:
            from greenroom.actors.stages import RayUpstream

            require_cuts(spec, options)
            if self._upstream:  # of an opening that failed
                self._upstream.close()
            self._upstream = RayUpstream(self._find_package, spec, options)
        opened = open_decoder(spec, options, self._upstream)
        decoder = opened.component
        if opened.declined:
            logger.warning("%s runs on ort: %s", spec.decoder_name, opened.declined)
        source = None if decoder.embeds_tokens else self._open_source()
        speculator = open_speculator(spec, options, decoder)
        loop = DecodeLoop(decoder, source, speculator, share_prefixes=options.cache)
        self._thread = LoopThread(loop)
        self._constraints = Constraints(spec)
        return {
            **asdict(decoder.engine),
            "context": decoder.limits.context,
            "max_length": loop.scheduler.max_length,
            "routes_steps": options.route_steps and source is not None,
            "shared_pages": decoder.page_count if loop.scheduler.shares else 0,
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
        self,
        order: wire.Message,
        parcels: tuple[bytes, ...],
        send: Callable[[Update | GreenroomError], None],
    ) -> Job:
        """After the prompt's parcels come the generated tokens', where steps are routed."""
        spec, prompt, generated = self._spec, order["tokens"], order["generated"]
        settings = Sampling.model_construct(**order["sampling"])
        constraint = None if settings.grammar is None else self._constraints.start(settings.grammar)
        sampler = Sampler(settings, len(prompt), spec.vocab_size, constraint)
        for token in generated:
            sampler.accept(token)

        known = wire.unpack_tensors(spec, parcels[: order["prompt_parcels"]])
        inputs = SequenceInputs(spec, known, prompt, order["positions"])
        if later := parcels[order["prompt_parcels"] :]:
            rows = routed_rows(spec, wire.unpack_tensors(spec, later), len(generated))
            inputs.generated = [
                {port: array[:, at : at + 1] for port, array in rows.items()}
                for at in range(len(generated))
            ]
        media, spans = order["content_hashes"], inputs.spans
        sequence = Sequence(order["id"], prompt + generated, len(prompt), media, spans)
        if (name := order["adapter"]) is not None:
            sequence.adapter = 1 + [adapter.name for adapter in spec.adapters].index(name)
        if spec.io.switch:
            sequence.longest_short = spec.io.switch.after
        job = Job(sequence, sampler, inputs, send, order["flush_seconds"])
        if settings.aligned_frames and isinstance(alignment := spec.io.alignment, Alignment):
            job.aligner = Aligner(alignment, inputs.fixed, settings.aligned_frames)
        return job


def _stats(loop: DecodeLoop) -> wire.Message:
    scheduler = loop.scheduler
    return {
        "running": len(scheduler.running),
        "waiting": len(scheduler.waiting),
        "preemptions": scheduler.preemptions,
        "pages_free": sum(len(pool.free) for pool in scheduler.page_pools),
        "pages_held": sum(len(pool.holders) for pool in scheduler.page_pools),
        "pages_cached": sum(len(pool.idle) for pool in scheduler.page_pools),
    }
