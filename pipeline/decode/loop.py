"""The decode loop. A turn schedules a step and submits it, then commits the one before."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import NO_TOKEN
from greenroom.pipeline.backends.seams import Chunk, Outcome, PipelineDecoderComponent
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.sampling.sampler import Sampler, TokenLogprob, token_logprob
from greenroom.pipeline.decode.scheduler import Policy, Scheduler
from greenroom.pipeline.decode.sequence import Part, Sequence
from greenroom.pipeline.errors import FaultError, GreenroomError, one_line
from greenroom.pipeline.package.spec import Tensors

logger = logging.getLogger(__name__)

# Each streamed message costs the decode threads about a millisecond, so tokens travel in groups.
FLUSH_SECONDS = 0.05
# Many streams get larger groups, so that together they send no more than this many would.
_PROMPT_STREAMS, _MOST_STRETCH = 3, 4

FinishReason = Literal["stop", "length"]
# Gives a generated token's inputs, from the request's held tensors; None if they will be supplied.
Source = Callable[[int, Tensors], Tensors | None]


@dataclass
class Update:
    """What happened to a request since its last update."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    captured_steps: int = 0
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None


@dataclass(eq=False)
class Job:
    sequence: Sequence
    sampler: Sampler
    inputs: SequenceInputs
    send: Callable[[Update | GreenroomError], None]
    flush_seconds: float | None = None  # for a caller who does not watch the tokens come
    unsent: Update = field(default_factory=Update)
    flush_at: float = 0  # so the first token goes at once


class _Flight(NamedTuple):
    """A step that is submitted and not yet committed."""

    parts: list[Part]
    outcome: Outcome | Exception


_NO_STEP = Outcome(was_captured=False, picks=lambda: np.empty(0))


class DecodeLoop:
    """Not thread-safe. `source` is None where generated tokens need nothing but their ids."""

    def __init__(
        self, decoder: PipelineDecoderComponent, source: Source | None, *, share_prefixes: bool
    ) -> None:
        self.decoder = decoder
        self.jobs: dict[int, Job] = {}
        self._source = source
        self._flights: deque[_Flight] = deque()
        limits = decoder.limits
        sizes = limits.context, limits.batch, limits.chunk, limits.wanted
        policy = Policy(*sizes, share_prefixes, limits.span)
        self.scheduler = Scheduler(decoder.blocks, policy, decoder.release)

    def add(self, job: Job) -> None:
        """It may come with tokens that another decoder generated, and goes on from them."""
        sequence, inputs, settings = job.sequence, job.inputs, job.sampler.settings
        generated = sequence.tokens[sequence.prompt_len :]
        if settings.max_tokens:
            sequence.limit = sequence.prompt_len + settings.max_tokens
        if settings.prompt_logprobs is not None and not generated:
            sequence.unscored = range(sequence.prompt_len - 1)
        try:
            if self._source and not inputs.generated:
                inputs.generated = [self._source(token, inputs.held) or {} for token in generated]
            self.scheduler.add(sequence)
        except Exception as error:
            self._fail(job, error)
        else:
            self.jobs[sequence.id] = job

    def cancel(self, sequence_id: int) -> None:
        if job := self.jobs.pop(sequence_id, None):
            self.scheduler.remove(job.sequence)

    def supply(self, sequence_id: int, rows: Tensors) -> None:
        if job := self.jobs.get(sequence_id):
            job.inputs.generated.append(rows)
            job.sequence.waits_for_inputs = False

    def turn(self) -> bool:
        """False if there is nothing to do until the next add, cancel or supply."""
        running_before, was_busy = len(self.scheduler.running), bool(self._flights)
        stays_in_flight = False
        if parts := self.scheduler.schedule():
            self._flights.append(flight := self._submit(parts))
            stays_in_flight = self._may_run_ahead_of(flight)
        while len(self._flights) > stays_in_flight:
            self._land(self._flights.popleft())
        return was_busy or bool(parts) or len(self.scheduler.running) != running_before

    def _may_run_ahead_of(self, flight: _Flight) -> bool:
        """Not if the host needs one of its tokens to prepare the next step."""
        if not self.decoder.runs_ahead or self._source or isinstance(flight.outcome, Exception):
            return False
        return not any(self.jobs[part.sequence.id].sampler.follows_tokens for part in flight.parts)

    def _submit(self, parts: list[Part]) -> _Flight:
        chunks = []
        for part in parts:
            job = self.jobs[part.sequence.id]
            try:
                chunks.append(self._chunk(job, part))
            except Exception as error:
                self._fail(job, error)
        parts = [part for part in parts if not part.is_void]
        try:
            return _Flight(parts, self.decoder.step(chunks) if chunks else _NO_STEP)
        except Exception as error:
            return _Flight(parts, error)

    def _chunk(self, job: Job, part: Part) -> Chunk:
        sequence, sampler = job.sequence, job.sampler
        start, tokens = part.start if self.decoder.use_kv else 0, sequence.tokens
        wants = [sampler.want_score_of(tokens[position + 1]) for position in part.scored]
        if part.draws:
            wants.append(sampler.want(part.end))
        extras = job.inputs.extras(start, part.end, len(tokens))
        held = sequence.pages, sequence.states
        return Chunk(sequence.lane, tokens, start, part.end, *held, extras, wants)

    def _land(self, flight: _Flight, *, is_retry: bool = False) -> None:
        try:
            if isinstance(flight.outcome, Exception):
                raise flight.outcome
            picks = flight.outcome.picks()
        except Exception as error:
            if is_retry:
                self._fail(self.jobs[flight.parts[0].sequence.id], error)
            else:
                self._retry(flight)
            return
        end = 0
        for part in flight.parts:
            first, end = end, end + len(part.scored) + part.draws
            if not part.is_void:
                job = self.jobs[part.sequence.id]
                try:
                    self._commit(job, part, picks[first:end], flight.outcome.was_captured)
                except Exception as error:
                    self._fail(job, error)

    def _retry(self, failed: _Flight) -> None:
        """No step changes what it reads, so each part can run again, alone to find a culprit."""
        parts = [part for flight in (failed, *self._flights) for part in flight.parts]
        self._flights.clear()
        for part in parts:
            if not part.is_void:
                self._land(self._submit([part]), is_retry=True)

    def _commit(self, job: Job, part: Part, picks: Array, was_captured: bool) -> None:
        sequence, settings, update = job.sequence, job.sampler.settings, job.unsent
        self.scheduler.commit(part)
        for position, pick in zip(part.scored, picks, strict=False):
            token, alternatives = sequence.tokens[position + 1], settings.prompt_logprobs or 0
            update.prompt_logprobs.append(token_logprob(pick, token, alternatives))
        if part.draws:
            update.captured_steps += was_captured and part.end > sequence.prompt_len
            self._accept(job, picks[-1])

    def _accept(self, job: Job, pick: Array) -> None:
        if (token := int(pick[0])) == NO_TOKEN:
            raise GreenroomError("no token can follow: every logit is NaN or ruled out")
        sequence, sampler, update = job.sequence, job.sampler, job.unsent
        sequence.tokens.append(token)
        sampler.accept(token)
        update.tokens.append(token)
        if sampler.settings.logprobs is not None:
            update.logprobs.append(token_logprob(pick, token, sampler.settings.logprobs))

        update.finish_reason = self._finish_reason(job, token)
        if update.finish_reason:
            self.cancel(sequence.id)
        elif self._source:
            rows = self._source(token, job.inputs.held)
            sequence.waits_for_inputs = True
            if rows is not None:
                self.supply(sequence.id, rows)

        now = time.monotonic()
        if update.finish_reason or sequence.waits_for_inputs or now >= job.flush_at:
            update.cached_tokens = sequence.cached_tokens or 0
            job.unsent, job.flush_at = Update(), now + (job.flush_seconds or self._flush_seconds)
            job.send(update)

    @property
    def _flush_seconds(self) -> float:
        stretch = len(self.scheduler.running) / _PROMPT_STREAMS
        return FLUSH_SECONDS * min(max(stretch, 1), _MOST_STRETCH)

    def _finish_reason(self, job: Job, token: int) -> FinishReason | None:
        sampler, sequence = job.sampler, job.sequence
        is_complete = sampler.constraint and sampler.constraint.is_complete
        if token in sampler.settings.stop_tokens or is_complete:
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.limit else None

    def _fail(self, job: Job, error: Exception) -> None:
        self.cancel(job.sequence.id)
        if not isinstance(error, GreenroomError):
            logger.error("a request failed", exc_info=error)
            error = FaultError(f"the decoder failed: {one_line(error)}")
        job.send(error)
