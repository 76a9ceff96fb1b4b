"""The decode loop. A turn is one decode step for all who can take it, then one chunk of prefill."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import NO_TOKEN
from greenroom.pipeline.backends.seams import Chunk, Logits, Picker, PipelineDecoderComponent
from greenroom.pipeline.decode.cache.pages import PagePool
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.sampling.sampler import Sampler, TokenLogprob, token_logprob
from greenroom.pipeline.decode.scheduler import Policy, Scheduler, Sequence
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


class DecodeLoop:
    """Not thread-safe. `source` is None where generated tokens need nothing but their ids."""

    def __init__(
        self, decoder: PipelineDecoderComponent, source: Source | None, *, share_prefixes: bool
    ) -> None:
        self.decoder = decoder
        self.jobs: dict[int, Job] = {}
        self._source = source
        limits = decoder.limits
        policy = Policy(
            limits.context,
            limits.batch,
            limits.chunk,
            share_prefixes=share_prefixes and decoder.resumes_from_pages,
            resumes=decoder.resumes_from_pages,
            window=decoder.sliding_window,
            sinks=decoder.sink_tokens,
        )
        self.scheduler = Scheduler(PagePool(decoder.page_count), policy, decoder.rewind)

    def add(self, job: Job) -> None:
        """It may come with tokens that another decoder generated, and goes on from them."""
        sequence, inputs = job.sequence, job.inputs
        generated = sequence.tokens[sequence.prompt_len :]
        if job.sampler.settings.prompt_logprobs is not None and not generated:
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
        running_before = len(self.scheduler.running)
        if batch := [(self.jobs[sequence.id], 1) for sequence in self.scheduler.next_decode()]:
            for work in [batch] if self.decoder.repeats_safely else ([one] for one in batch):
                self._step(work, is_decode=True)
        if prefill := self.scheduler.next_prefill():
            self._step([(self.jobs[prefill[0].id], prefill[1])], is_decode=False)
        return bool(batch or prefill) or len(self.scheduler.running) != running_before

    def _step(self, work: list[tuple[Job, int]], *, is_decode: bool) -> None:
        chunks = [self._chunk(job, count) for job, count in work]
        try:
            captured = self.decoder.step(chunks)
        except Exception as error:
            if len(work) == 1:
                self._fail(work[0][0], error)
            else:  # nothing is committed yet, so each can try alone, and only the culprit fails
                for one in work:
                    self._step([one], is_decode=is_decode)
            return

        for job, count in work:
            self.scheduler.commit(job.sequence, count)
        self.decoder.mirror_last_present_kv()
        for job, _ in work:
            self.scheduler.slide(job.sequence)
            job.unsent.captured_steps += is_decode and captured

        if chunks[0].logits is Logits.ALL:  # only in prefill, which takes one chunk a step
            self._score(work[0][0])

        ready = [job for job, _ in work if job.sequence.computed == len(job.sequence.tokens)]
        if not ready:
            return
        tokens = self.decoder.sample([self._picker(job) for job in ready])
        for job, token in zip(ready, tokens, strict=True):
            try:
                if job.sequence.id in self.jobs:
                    self._accept(job, token)
            except Exception as error:
                self._fail(job, error)

    def _chunk(self, job: Job, count: int) -> Chunk:
        sequence = job.sequence
        start, end = sequence.computed if self.decoder.use_kv else 0, sequence.computed + count
        logits = Logits.LAST if end == len(sequence.tokens) else Logits.NONE
        return Chunk(
            sequence=sequence.id,
            input_tokens=sequence.tokens[start:end],
            past_len=start,
            pages=sequence.pages,
            extras=job.inputs.extras(start, end),
            logits=Logits.ALL if sequence.unscored else logits,
            draw=job.sampler.draw,
        )

    def _score(self, job: Job) -> None:
        """Each of the step's rows tells how likely the prompt's next token was."""
        sequence, alternatives = job.sequence, job.sampler.settings.prompt_logprobs or 0
        rows = self.decoder.next_token_logits()
        scored = range(sequence.unscored.start, min(sequence.unscored.stop, sequence.computed))
        job.unsent.prompt_logprobs += [
            token_logprob(rows[at - sequence.computed], sequence.tokens[at + 1], alternatives)
            for at in scored
        ]
        sequence.unscored = sequence.unscored[len(scored) :]

    def _picker(self, job: Job) -> Picker | None:
        pick = job.sampler.picker
        if pick is None:
            return None

        def pick_or_fail(logits: Array) -> int:
            try:
                return pick(logits)
            except Exception as error:
                self._fail(job, error)
                return NO_TOKEN

        return pick_or_fail

    def _accept(self, job: Job, token: int) -> None:
        if token == NO_TOKEN:
            raise GreenroomError("no token can follow: every logit is NaN or ruled out")
        sequence, sampler, update = job.sequence, job.sampler, job.unsent
        sequence.tokens.append(token)
        sampler.accept(token)
        update.tokens.append(token)
        if sampler.last_logprob:
            update.logprobs.append(sampler.last_logprob)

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
        settings, constraint, length = (
            job.sampler.settings,
            job.sampler.constraint,
            len(job.sequence.tokens),
        )
        if token in settings.stop_tokens or (constraint and constraint.is_complete):
            return "stop"
        if (
            length - job.sequence.prompt_len == settings.max_tokens
            or length >= self.scheduler.max_length
        ):
            return "length"
        return None

    def _fail(self, job: Job, error: Exception) -> None:
        self.cancel(job.sequence.id)
        if not isinstance(error, GreenroomError):
            logger.error("a request failed", exc_info=error)
            error = FaultError(f"the decoder failed: {one_line(error)}")
        job.send(error)
