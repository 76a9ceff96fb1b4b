"""The driver: it takes a request through the components that a `PipelineSpec` names."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from greenroom.actors import wire
from greenroom.actors.answer import Answer
from greenroom.actors.encodings import CACHE_BYTES, Encodings
from greenroom.actors.replica import Parcel, Replica
from greenroom.actors.streams import merge
from greenroom.actors.trace import Trace
from greenroom.pipeline.decode.inputs import components_to_run
from greenroom.pipeline.decode.loop import Update
from greenroom.pipeline.decode.scheduler import MAX_QUEUED, check_length
from greenroom.pipeline.errors import OverloadedError
from greenroom.pipeline.options import EngineOptions
from greenroom.pipeline.package.spec import Component, PipelineSpec
from greenroom.pipeline.prompt.builder import Prompt, PromptBuilder
from greenroom.pipeline.prompt.preprocessor import Preprocessor
from greenroom.pipeline.request import Conversation, Request, build_request
from greenroom.pipeline.results import Piece

logger = logging.getLogger(__name__)

# What a request has so far, by endpoint. One parcel may hold several endpoints.
Parcels = dict[str, list[Parcel]]


class Driver:
    """Lives on one event loop. Any number of requests may be in it at once."""

    builder: PromptBuilder
    _decoder: wire.Message

    def __init__(
        self,
        spec: PipelineSpec,
        replicas: Mapping[str, Replica],
        options: EngineOptions,
        preprocessor: Preprocessor | None = None,
    ) -> None:
        self.replicas = replicas
        self.spec = spec
        self._encodings = Encodings(replicas, CACHE_BYTES if options.cache else 0)
        self._preprocessor = preprocessor
        self._requests = 0

    async def open(self) -> None:
        self.builder, descriptions = await asyncio.gather(
            asyncio.to_thread(PromptBuilder, self.spec, self._preprocessor),
            asyncio.gather(*(replica.call("open", {}) for replica in self.replicas.values())),
        )
        self._decoder = dict(zip(self.replicas, descriptions, strict=True))[self.spec.decoder_name]
        for warning in (line for opened in descriptions for line in opened["warnings"]):
            logger.warning("%s", warning)

    async def close(self) -> None:
        self._encodings.clear()
        await asyncio.gather(*(replica.close() for replica in self.replicas.values()))

    def check_room(self) -> None:
        if self._requests >= MAX_QUEUED:
            raise OverloadedError(f"the queue is full: {MAX_QUEUED} requests are under way")

    def stream(
        self,
        conversation: Conversation | None,
        options: Mapping[str, Any],
        trace: Trace | None = None,
    ) -> AsyncGenerator[Piece]:
        return self.serve(
            partial(build_request, self.spec, self.builder, conversation, options), trace
        )

    async def serve(
        self, prepare: Callable[[], Request], trace: Trace | None = None
    ) -> AsyncGenerator[Piece]:
        """`prepare` runs on a thread, once the request has a place in the queue."""
        self.check_room()
        arrival, trace = time.perf_counter(), trace or Trace()
        self._requests += 1
        try:
            request = await asyncio.to_thread(prepare)
            prompt, decoder = request.prompt, self._decoder
            check_length(len(prompt.input_ids), decoder["context"], decoder["max_length"])
            trace.lap("prepare")

            known = {name: [Parcel.of({name: array})] for name, array in prompt.tensors.items()}
            async with aclosing(self._encode(prompt, known, trace)) as progress:
                async for piece in progress:
                    yield piece
            for component in components_to_run(self.spec, prompt):
                await self._run([component], prompt.input_ids, known)
                trace.lap(component.name)

            answers = [
                self._answer(request, i, known, arrival) for i in range(len(request.choices))
            ]
            stage = "prefill"
            async with aclosing(merge(answers)) as pieces:
                async for piece in pieces:
                    trace.lap(stage)
                    stage = "decode"
                    yield piece
        finally:
            self._requests -= 1

    async def _encode(self, prompt: Prompt, known: Parcels, trace: Trace) -> AsyncGenerator[Piece]:
        done, total = 0, sum(media.parts for media in prompt.media)
        if total:
            yield Piece(progress=(0, total))
        for media in prompt.media:
            async with aclosing(self._encodings.encode(media)) as parts:
                async for part in parts:
                    _note_outputs(known, media.encoder, part)
                    trace.lap(media.encoder.name)
                    done += 1
                    yield Piece(progress=(done, total))

    async def _run(
        self, components: Iterable[Component], tokens: list[int], known: Parcels
    ) -> None:
        for component in components:
            inputs = self._pick(known, map(component.endpoint, component.inputs))
            _note_outputs(
                known,
                component,
                await self.replicas[component.name].run({"tokens": tokens}, inputs),
            )

    async def _answer(
        self, request: Request, index: int, known: Parcels, arrival: float
    ) -> AsyncGenerator[Piece]:
        spec, decoder = self.spec, self.replicas[self.spec.decoder_name]
        answer = Answer(request, index, self.builder.tokenizer, self._decoder, arrival)
        message = {
            "id": secrets.randbits(63),
            "tokens": request.prompt.input_ids,
            "content_hashes": request.prompt.content_hashes(),
            "positions": request.prompt.positions,
            "sampling": request.choices[index].model_dump(),
        }
        inputs = self._pick(
            known, [*map(spec.decoder.endpoint, spec.decoder.inputs), *spec.held_inputs]
        )
        async with aclosing(decoder.generate(message, inputs)) as updates:
            async for update in updates:
                piece = answer.take(Update(**update))
                if self._decoder["routes_steps"] and not piece.result:
                    await self._route_step(message["id"], piece.tokens, known)
                yield piece
                if piece.result:
                    return

    async def _route_step(
        self, request_id: object, tokens: list[int], prompt_known: Parcels
    ) -> None:
        spec = self.spec
        held = {*spec.held_inputs, *map(spec.edges.get, spec.held_inputs)}
        known = {name: parcels for name, parcels in prompt_known.items() if name in held}
        await self._run(spec.step_components, tokens, known)
        rows = self._pick(known, map(spec.decoder.endpoint, spec.per_token_inputs(spec.decoder)))
        await self.replicas[spec.decoder_name].call("supply", {"id": request_id}, rows)

    def _pick(self, known: Parcels, inputs: Iterable[str]) -> Sequence[Parcel]:
        """The parcels that feed these inputs, each once."""
        edges = self.spec.edges
        groups = (known.get(name) or known.get(edges.get(name, ""), []) for name in inputs)
        return [parcel for group in {id(g): g for g in groups}.values() for parcel in group]


def _note_outputs(known: Parcels, component: Component, parcel: Parcel) -> None:
    """A component's outputs share one list, in which a repeated picture's parcels stand twice."""
    endpoints = list(map(component.endpoint, component.outputs))
    parcels = known.get(endpoints[0], [])
    parcels.append(parcel)
    known.update(dict.fromkeys(endpoints, parcels))
