"""The decode loop. A turn schedules a step and submits it, then commits one before it."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import NO_TOKEN
from greenroom.pipeline.backends.seams import Chunk, Outcome, PipelineDecoderComponent
from greenroom.pipeline.decode.job import FinishReason, Job, Update
from greenroom.pipeline.decode.sampling.sampler import token_logprob
from greenroom.pipeline.decode.scheduler import Scheduler
from greenroom.pipeline.decode.sequence import Part
from greenroom.pipeline.decode.speculation.speculator import Speculator
from greenroom.pipeline.errors import FaultError, GreenroomError, InputError, one_line
from greenroom.pipeline.package.spec import Tensors

logger = logging.getLogger(__name__)

# Each streamed message costs the decode threads about a millisecond, so tokens travel in groups.
FLUSH_SECONDS = 0.05
# Many streams get larger groups, so that together they send no more than this many would.
_PROMPT_STREAMS, _MOST_STRETCH = 3, 4

# Gives a generated token's inputs, from the request's held tensors; None if they will be supplied.
Source = Callable[[int, Tensors], Tensors | None]


class _Flight(NamedTuple):
    """A step that is submitted and not yet committed."""

    parts: list[Part]
    outcome: Outcome | Exception
    began: float


_NO_STEP = Outcome(was_captured=False, picks=lambda: np.empty(0))


class DecodeLoop:
    """Not thread-safe. `source` is None where generated tokens need nothing but their ids."""

    def __init__(
        self,
        decoder: PipelineDecoderComponent,
        source: Source | None,
        speculator: Speculator | None = None,
        *,
        share_prefixes: bool,
    ) -> None:
        self.decoder = decoder
        self.jobs: dict[int, Job] = {}
        self._source = source
        self._flights: deque[_Flight] = deque()
        self._landed_at = 0.0
        self.speculator = speculator
        self.scheduler = Scheduler.of(decoder, share_prefixes=share_prefixes)

    def add(self, job: Job) -> None:
        """It may come with tokens that another decoder generated, and goes on from them."""
        sequence, inputs, settings = job.sequence, job.inputs, job.sampler.settings
        generated = sequence.tokens[sequence.prompt_len :]
        if settings.max_tokens:
            sequence.limit = sequence.prompt_len + settings.max_tokens
        if settings.prompt_logprobs is not None and not generated:
            sequence.unscored = range(sequence.prompt_len - 1)
        sequence.computes_answer = job.aligner is not None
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
            if self.speculator:
                self.speculator.forget(job)

    def supply(self, sequence_id: int, rows: Tensors) -> None:
        if job := self.jobs.get(sequence_id):
            job.inputs.generated.append(rows)
            job.sequence.waits_for_inputs = False

    def turn(self) -> bool:
        """False if there is nothing to do until the next add, cancel or supply."""
        running_before, was_busy = len(self.scheduler.running), bool(self._flights)
        left_in_flight = max(0, len(self._flights) - 1)
        if parts := self.scheduler.schedule():
            self._flights.append(flight := self._submit(self._with_drafts(parts)))
            left_in_flight = self._steps_to_leave(flight)
        while len(self._flights) > left_in_flight:
            self._land(self._flights.popleft())
        return was_busy or bool(parts) or len(self.scheduler.running) != running_before

    def _steps_to_leave(self, latest: _Flight) -> int:
        """Under way, while the next is scheduled."""
        if isinstance(latest.outcome, Exception):
            return 0
        return self.decoder.stages - 1 + self._may_run_ahead_of(latest)

    def _may_run_ahead_of(self, flight: _Flight) -> bool:
        """Not if the host needs one of its tokens to prepare the next step."""
        if not self.decoder.runs_ahead or self._source:
            return False
        jobs = self._jobs_of(flight.parts)
        if any(part.drafts for part in flight.parts) or any(j.sampler.follows_tokens for j in jobs):
            return False
        return not (self.speculator and self.speculator.is_keen(jobs))

    def _with_drafts(self, parts: list[Part]) -> list[Part]:
        """Only where no prompt could use the rows, and the last tokens are known."""
        feeds_back = self.decoder.runs_ahead and self._flights
        if not self.speculator or self.scheduler.waiting or feeds_back:
            return parts
        if not all(part.is_decode for part in parts):
            return parts
        jobs = self._jobs_of(parts)
        try:
            drafts = self.speculator.drafts(jobs)
        except InputError:  # a grammar has failed, which its own part is about to show
            return parts
        except Exception:
            self._stop_speculating()
            return parts
        for number, job in enumerate(jobs):
            if draft := drafts.get(job):
                job.draft_wants = job.sampler.wants_after(draft, parts[number].end)
                parts[number] = self.scheduler.drafted(parts[number], draft[: len(job.draft_wants)])
        return parts

    def _show_proposers(self, parts: list[Part], hidden: Callable[[], Array]) -> None:
        """The final rows of a step that is committed, without those of wrong guesses."""
        proposers = self.speculator.proposers if self.speculator else ()
        try:
            rows = hidden()
            for part in parts:
                sequence, kept = part.sequence, part.sequence.computed - part.start
                for proposer in () if part.is_void else proposers:
                    proposer.observe(self.jobs[sequence.id], part.start, rows[:kept])
                rows = rows[part.end - part.start :]
        except Exception:
            self._stop_speculating()

    def _show_aligners(self, parts: list[Part], queries: Tensors) -> None:
        end = 0
        for part in parts:
            first, end = end, end + part.end - part.start
            if not part.is_void and (aligner := self.jobs[part.sequence.id].aligner):
                aligner.observe(part.start, {n: rows[first:end] for n, rows in queries.items()})

    def _stop_speculating(self) -> None:
        logger.exception("speculation failed, and is now off")
        self.speculator = None

    def _jobs_of(self, parts: list[Part]) -> list[Job]:
        return [self.jobs[part.sequence.id] for part in parts]

    def _submit(self, parts: list[Part]) -> _Flight:
        chunks, began = [], time.perf_counter()
        for part in parts:
            job = self.jobs[part.sequence.id]
            try:
                chunks.append(self._chunk(job, part))
            except Exception as error:
                self._fail(job, error)
        parts = [part for part in parts if not part.is_void]
        try:
            return _Flight(parts, self.decoder.step(chunks) if chunks else _NO_STEP, began)
        except Exception as error:
            return _Flight(parts, error, began)

    def _chunk(self, job: Job, part: Part) -> Chunk:
        sequence, sampler = job.sequence, job.sampler
        start, tokens = part.start if self.decoder.use_kv else 0, sequence.tokens
        wants = [sampler.want_score_of(tokens[position + 1]) for position in part.scored]
        if part.draws:
            wants.append(sampler.want(part.end - len(part.drafts)))
        extras = job.inputs.extras(start, part.end, len(tokens))
        if part.drafts:
            tokens, wants = [*tokens, *part.drafts], wants + job.draft_wants[: len(part.drafts)]
        held = sequence.pages, sequence.states
        rows = sequence.lane, tokens, start, part.end
        return Chunk(*rows, *held, extras, wants, bool(job.aligner), sequence.adapter)

    def _land(self, flight: _Flight, *, is_retry: bool = False) -> None:
        try:
            if isinstance(flight.outcome, Exception):
                raise flight.outcome
            picks = flight.outcome.picks()
            if flight.outcome.queries:
                self._show_aligners(flight.parts, flight.outcome.queries())
        except Exception as error:
            if is_retry:
                self._fail(self.jobs[flight.parts[0].sequence.id], error)
            else:
                self._retry(flight)
            return
        began, self._landed_at = max(flight.began, self._landed_at), time.perf_counter()
        if self.speculator and flight.parts and all(part.is_decode for part in flight.parts):
            self.speculator.costs.note(len(picks), self._landed_at - began)
        end = 0
        for part in flight.parts:
            first, end = end, end + len(part.scored) + part.draws + len(part.drafts)
            if not part.is_void:
                job = self.jobs[part.sequence.id]
                try:
                    self._commit(job, part, picks[first:end], flight.outcome.was_captured)
                except Exception as error:
                    self._fail(job, error)
        if flight.outcome.hidden:
            self._show_proposers(flight.parts, flight.outcome.hidden)

    def _retry(self, failed: _Flight) -> None:
        """No step changes what it reads, so each part can run again, alone to find a culprit."""
        parts = [part for flight in (failed, *self._flights) for part in flight.parts]
        self._flights.clear()
        for part in parts:
            if not part.is_void:
                self._land(self._submit([part]), is_retry=True)

    def _commit(self, job: Job, part: Part, picks: Array, was_captured: bool) -> None:
        sequence, settings, update = job.sequence, job.sampler.settings, job.unsent
        for position, pick in zip(part.scored, picks, strict=False):
            token, alternatives = sequence.tokens[position + 1], settings.prompt_logprobs or 0
            update.prompt_logprobs.append(token_logprob(pick, token, alternatives))
        kept = 0  # a draft's row counts only if the token that it was fed is the one drawn
        for pick, draft in zip(picks[len(part.scored) :], (*part.drafts, None), strict=False):
            update.captured_steps += was_captured and part.end > sequence.prompt_len
            if self._accept(job, pick) != draft or update.finish_reason:
                break
            kept += 1
        update.drafted_tokens += len(part.drafts)
        update.accepted_tokens += kept
        self.scheduler.commit(part, kept)
        if part.draws:
            self._go_on(job)

    def _accept(self, job: Job, pick: Array) -> int:
        if (token := int(pick[0])) == NO_TOKEN:
            raise GreenroomError("no token can follow: every logit is NaN or ruled out")
        sequence, sampler, update = job.sequence, job.sampler, job.unsent
        sequence.tokens.append(token)
        sampler.accept(token)
        update.tokens.append(token)
        if sampler.settings.logprobs is not None:
            update.logprobs.append(token_logprob(pick, token, sampler.settings.logprobs))
        update.finish_reason = self._finish_reason(job, token)
        return token

    def _go_on(self, job: Job) -> None:
        """End it, or get its new token's inputs; and send what is due."""
        sequence, update = job.sequence, job.unsent
        if update.finish_reason:
            self.cancel(sequence.id)
        elif self._source:
            rows = self._source(sequence.tokens[-1], job.inputs.held)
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
