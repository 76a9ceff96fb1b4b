"""Drafts from a smaller model with the same tokenizer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from greenroom.kernels.draw import Want, mask_words
from greenroom.pipeline.backends.seams import Chunk, PipelineDecoderComponent
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.scheduler import Scheduler
from greenroom.pipeline.decode.sequence import Sequence as Tokens
from greenroom.pipeline.decode.speculation.drawing import PRIOR, Drawing, Shadow
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH


@dataclass(eq=False, kw_only=True)
class _Shadow(Shadow):
    sequence: Tokens


class DraftModel(Drawing[_Shadow]):
    """It has blocks and a scheduler of its own."""

    def __init__(
        self,
        decoder: PipelineDecoderComponent,
        vocabulary: int,
        unknown: Collection[int],
        *,
        share_prefixes: bool,
    ) -> None:
        super().__init__(decoder, unknown)
        self.scheduler = Scheduler.of(decoder, share_prefixes=share_prefixes)
        self._vocabulary = vocabulary
        self._shadows: dict[int, _Shadow] = {}
        self._resting: set[Tokens] = set()

    def promise(self, job: Job) -> float:
        is_too_long = len(job.sequence.tokens) + MAX_DEPTH >= self.scheduler.max_length
        if is_too_long or not job.sampler.can_look_ahead:
            return 0
        shadow = self._shadows.get(job.sequence.id)
        return shadow.chance if shadow else PRIOR

    def forget(self, job: Job) -> None:
        if shadow := self._shadows.pop(job.sequence.id, None):
            self.scheduler.remove(shadow.sequence)

    def _shadows_of(self, jobs: Sequence[Job]) -> list[_Shadow | None]:
        """With stages, other answers are under way or await their turn, and keep their drafts."""
        self._resting.clear()
        for shadow in list(self._shadows.values()):
            answer = shadow.job.sequence
            if shadow.job in jobs or shadow.seen < len(answer.tokens) <= answer.scheduled:
                self._follow(shadow)
            else:
                self._resting.add(shadow.sequence)
        return [self._shadows.get(job.sequence.id) or self._start(job) for job in jobs]

    def _start(self, job: Job) -> _Shadow | None:
        own = job.sequence
        if not (tokens := self._known(own.tokens)):
            return None
        hashes = [(0, digest) for _, digest in own.media]  # they keep clients' prefixes apart
        self.scheduler.add(sequence := Tokens(own.id, tokens, len(tokens), hashes))
        self._shadows[own.id] = _Shadow(job=job, seen=len(own.tokens), sequence=sequence)
        return self._shadows[own.id]

    def _follow(self, shadow: _Shadow) -> None:
        """Learn from the answer's new tokens, and keep what was computed of those it guessed."""
        sequence, (news, guessed) = shadow.sequence, shadow.learn()
        agreed = len(sequence.tokens) + guessed
        sequence.tokens += self._known(news)
        last = len(sequence.tokens) - 1  # which must be fed, for its logits
        if sequence.computed > last or last + MAX_DEPTH >= self.scheduler.max_length:
            self.forget(shadow.job)
        elif sequence.scheduled > sequence.computed:
            self.scheduler.settle(sequence, min(agreed, sequence.scheduled, last))

    def _catch_up(self, shadows: Sequence[_Shadow]) -> list[_Shadow]:
        """One step for all, so a long prompt is taken in over several, while its answer goes on."""
        parts = self.scheduler.schedule(self._resting)
        rows = [(self._shadows[part.sequence.id], part.start, part.end) for part in parts]
        for (shadow, *_), part in zip(rows, parts, strict=True):
            shadow.ahead = shadow.job.sampler.fork() if part.draws else None
        drawn = self._step(rows)
        for part in parts:
            self.scheduler.commit(part)
        return drawn

    def _deepen(self, shadows: Sequence[_Shadow]) -> list[_Shadow]:
        roomy = [shadow for shadow in shadows if self.scheduler.lengthen(shadow.sequence)]
        return self._step([(s, s.sequence.scheduled - 1, s.sequence.scheduled) for s in roomy])

    def _step(self, rows: Sequence[tuple[_Shadow, int, int]]) -> list[_Shadow]:
        if not rows:
            return []
        drawing = [shadow for shadow, *_ in rows if shadow.ahead]
        return self._draw(drawing, [self._chunk(*each) for each in rows])[0]

    def _chunk(self, shadow: _Shadow, start: int, end: int) -> Chunk:
        sequence, drafted = shadow.sequence, shadow.draft.tokens
        wants = [self._fitted(shadow.want())] if shadow.ahead else []
        held = sequence.pages, sequence.states
        return Chunk(sequence.lane, sequence.tokens + drafted, start, end, *held, wants=wants)

    def _fitted(self, want: Want) -> Want:
        """Models with one tokenizer may pad their vocabularies to different sizes."""
        bias, allowed = want.bias, want.allowed
        if bias is not None and len(bias) != self._vocabulary:
            bias = None
        if allowed is not None:
            words = mask_words(self._vocabulary)
            allowed = np.pad(allowed[:words], (0, max(0, words - len(allowed))))
        return want._replace(bias=bias, allowed=allowed)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [t for t in tokens if t < self._vocabulary and t not in self._unknown]
