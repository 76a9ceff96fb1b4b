"""One pass of a request through the components that a `PipelineSpec` names."""

import secrets
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from greenroom.actors.driver.answer import Answer
from greenroom.actors.driver.encodings import Encodings
from greenroom.actors.driver.member import Member
from greenroom.actors.driver.pool import Pool
from greenroom.actors.driver.replica import Parcel
from greenroom.actors.driver.routing import page_keys
from greenroom.actors.driver.streams import merge
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.decode.inputs import components_to_run
from greenroom.pipeline.decode.job import Update
from greenroom.pipeline.errors import TensorsLostError
from greenroom.pipeline.package.spec import Component, PipelineSpec
from greenroom.pipeline.prompt.builder import Prompt
from greenroom.pipeline.results import Piece

# What a request has so far, by endpoint. One parcel may hold several endpoints.
Parcels = dict[str, list[Parcel]]


@dataclass
class Attempt:
    """All that outlives a replica is in the prompt and the answers, so it can be run again."""

    spec: PipelineSpec
    pools: Mapping[str, Pool]
    encodings: Encodings
    prompt: Prompt
    answers: list[Answer]
    trace: Trace
    flush_seconds: float | None
    _parts_reported: int = -1

    async def run(self) -> AsyncGenerator[Piece]:
        prompt = self.prompt
        known = {name: [Parcel.of({name: array})] for name, array in prompt.tensors.items()}
        try:
            total = sum(media.parts for media in prompt.media)
            async with aclosing(self._encode(known)) as progress:
                async for done in progress:
                    if total and done > self._parts_reported:
                        self._parts_reported = done
                        yield Piece(progress=(done, total))
            if not self.answers:  # only the encodings were wanted
                return
            for component in components_to_run(self.spec, prompt):
                inputs = self._inputs_of(component, known)
                _note_outputs(
                    known, component, await self._ask(component, prompt.embedded_ids, inputs)
                )
                self.trace.lap(component.name)
            async with aclosing(self._decode(known)) as pieces:
                async for piece in pieces:
                    yield piece
        except TensorsLostError:
            self.encodings.forget(prompt.media)
            raise

    @property
    def _is_retry(self) -> bool:
        return self.trace.failovers > 0

    async def _encode(self, known: Parcels) -> AsyncGenerator[int]:
        """Counts the parts that are done."""
        yield (done := 0)
        for media in self.prompt.media:
            encode = partial(self._ask, media.encoder, [])
            async with aclosing(self.encodings.encode(media, encode)) as parts:
                async for part in parts:
                    _note_outputs(known, media.encoder, part)
                    self.trace.lap(media.encoder.name)
                    yield (done := done + 1)

    async def _ask(
        self, component: Component, tokens: list[int], inputs: Sequence[Parcel]
    ) -> Parcel:
        message = {"request": self.trace.id, "tokens": tokens}
        return await self.pools[component.name].run(message, inputs, wary=self._is_retry)

    async def _decode(self, known: Parcels) -> AsyncGenerator[Piece]:
        """All the answers go to one decoder, where they share the prompt's pages."""
        answers = [answer for answer in self.answers if not answer.is_finished]
        tokens, hashes = self.prompt.input_ids, self.prompt.content_hashes()
        pool, stage = self.pools[self.spec.decoder_name], "prefill"
        lease = pool.lease(page_keys(tokens, hashes), len(answers), wary=self._is_retry)
        async with lease as decoder:
            streams = [self._updates(decoder, answer, hashes, known) for answer in answers]
            async with aclosing(merge(streams)) as updates:
                # An update counts only here, as it is passed on: a loss drops those in between.
                async for answer, update in updates:
                    piece = answer.take(update, decoder.description)
                    self.trace.lap(stage)
                    stage = "decode"
                    if piece.result:
                        decoder.prefixes.add(page_keys(tokens + piece.result.tokens, hashes))
                    yield piece

    async def _updates(
        self, decoder: Member, answer: Answer, hashes: list[tuple[int, bytes]], known: Parcels
    ) -> AsyncGenerator[tuple[Answer, Update]]:
        spec, routes_steps = self.spec, decoder.description["routes_steps"]
        inputs = self._pick(
            known, [*map(spec.decoder.endpoint, spec.decoder.inputs), *spec.held_inputs]
        )
        message = {
            "id": secrets.randbits(63),
            "request": self.trace.id,
            "tokens": self.prompt.input_ids,
            "generated": answer.tokens,
            "content_hashes": hashes,
            "adapter": self.prompt.adapter and self.prompt.adapter.name,
            "positions": self.prompt.positions,
            "sampling": answer.sampling.model_dump(),
            "flush_seconds": self.flush_seconds,
            "prompt_parcels": len(inputs),
        }
        if routes_steps and answer.tokens:
            inputs = [*inputs, *await self._step_rows(answer.tokens, known)]
        async with aclosing(decoder.generate(message, inputs)) as updates:
            async for fields in updates:
                update = Update(**fields)
                if routes_steps and not update.finish_reason:
                    rows = await self._step_rows(update.tokens, known)
                    await decoder.call("supply", {"id": message["id"]}, rows)
                yield answer, update
                if answer.is_finished:
                    return

    async def _step_rows(self, tokens: list[int], prompt_known: Parcels) -> Sequence[Parcel]:
        """The decoder's inputs for generated tokens. These calls are too many to log."""
        spec = self.spec
        held = {*spec.held_inputs, *map(spec.edges.get, spec.held_inputs)}
        known = {name: parcels for name, parcels in prompt_known.items() if name in held}
        for component in spec.step_components:
            pool, inputs = self.pools[component.name], self._inputs_of(component, known)
            _note_outputs(known, component, await pool.run({"tokens": tokens}, inputs, wary=False))
        return self._pick(known, map(spec.decoder.endpoint, spec.per_token_inputs(spec.decoder)))

    def _inputs_of(self, component: Component, known: Parcels) -> Sequence[Parcel]:
        return self._pick(known, map(component.endpoint, component.inputs))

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
