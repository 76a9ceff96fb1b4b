"""Drafts from the model's own head for multi-token prediction.

Its row for a position takes the decoder's final row there and the token after, and guesses the
token after that. Past the known tokens, its own final rows stand in for the decoder's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Want
from greenroom.kernels.plan import FULL, pages_for
from greenroom.pipeline.backends.seams import Chunk, PipelineDecoderComponent
from greenroom.pipeline.decode.cache.pool import BlockPool
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.speculation.drawing import Drawing, Shadow
from greenroom.pipeline.package.spec import DecoderIO


@dataclass(eq=False, kw_only=True)
class _Shadow(Shadow):
    lane: int  # the answer's own
    first: int  # the position of its first row: the decoder gives none for what it found cached
    filled: int  # the position up to which its KV is of the decoder's rows
    waiting: list[Array] = field(default_factory=list)  # the decoder's rows from there on
    latest: Array | None = None  # its own final row, from which it made the last guess
    tokens: list[int] = field(default_factory=list)  # that its rows were fed
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.filled + len(self.waiting)


class Mtp(Drawing[_Shadow]):
    """An answer for which no page is left starts again from its next row."""

    def __init__(self, head: PipelineDecoderComponent, io: DecoderIO) -> None:
        super().__init__(head)
        self.pool = BlockPool(head.blocks[FULL])
        self._io = io
        self._shadows: dict[Job, _Shadow] = {}

    def observe(self, job: Job, start: int, hidden: Array) -> None:
        """A prompt's rows are taken in at once. Later ones wait for a draft, or until many do."""
        shadow = self._shadows.get(job)
        if not shadow or (shadow.lane, shadow.end) != (job.sequence.lane, start):
            shadow = self._start(job, start)
        shadow.waiting.extend(hidden)
        if not self._make_room(shadow, shadow.end):
            self.forget(job)
            return
        self._fill(shadow, min(shadow.end, job.sequence.prompt_len - 1))
        if len(shadow.waiting) > self._decoder.limits.batch:
            self._fill(shadow, shadow.end - 1)

    def promise(self, job: Job) -> float:
        shadow = self._shadows.get(job)
        if not shadow or not shadow.waiting or shadow.end != job.sequence.computed:
            return 0
        return shadow.chance if job.sampler.can_look_ahead else 0

    def forget(self, job: Job) -> None:
        if shadow := self._shadows.pop(job, None):
            self.pool.release(shadow.pages)
            self._decoder.release(shadow.lane)

    def _start(self, job: Job, start: int) -> _Shadow:
        lane, seen = job.sequence.lane, len(job.sequence.tokens)
        for other in [job, *(s.job for s in self._shadows.values() if s.lane == lane)]:
            self.forget(other)  # it was preempted
        self._shadows[job] = _Shadow(job=job, seen=seen, lane=lane, first=start, filled=start)
        return self._shadows[job]

    def _make_room(self, shadow: _Shadow, end: int) -> bool:
        lacking = pages_for(end - shadow.first) - len(shadow.pages)
        if lacking > self.pool.available or end - shadow.first > self._decoder.limits.context:
            return False
        shadow.pages += [self.pool.allocate() for _ in range(lacking)]
        return True

    def _fill(self, shadow: _Shadow, end: int) -> None:
        if end > shadow.filled:
            self._decoder.step([self._taken_in(shadow, end)])

    def _shadows_of(self, jobs: Sequence[Job]) -> list[_Shadow | None]:
        for job in jobs:
            self._shadows[job].learn()
        return [self._shadows[job] for job in jobs]

    def _catch_up(self, shadows: Sequence[_Shadow]) -> list[_Shadow]:
        is_crowded = sum(len(shadow.waiting) for shadow in shadows) > self._decoder.limits.rows
        for shadow in shadows:
            shadow.ahead = shadow.job.sampler.fork()
            if is_crowded:
                self._fill(shadow, shadow.end - 1)
        return self._guess({shadow: self._taken_in(shadow, shadow.end) for shadow in shadows})

    def _deepen(self, shadows: Sequence[_Shadow]) -> list[_Shadow]:
        chunks = {}
        for shadow in shadows:
            position = shadow.filled + len(shadow.draft.tokens) - 1
            if shadow.latest is not None and self._make_room(shadow, position + 1):
                guess = shadow.draft.tokens[-1:]
                chunks[shadow] = self._chunk(shadow, position, guess, [shadow.latest])
        return self._guess(chunks)

    def _guess(self, chunks: dict[_Shadow, Chunk]) -> list[_Shadow]:
        if not chunks:
            return []
        for shadow, chunk in chunks.items():
            chunk.wants = [_want(shadow)]
        grown, outcome = self._draw(list(chunks), list(chunks.values()))
        assert outcome.hidden
        for shadow, row in zip(chunks, outcome.hidden(), strict=True):
            shadow.latest = row
        return grown

    def _taken_in(self, shadow: _Shadow, end: int) -> Chunk:
        """Of the waiting rows before `end`. It writes over the KV of guessed ones."""
        start, shadow.filled = shadow.filled, end
        hidden, shadow.waiting = shadow.waiting[: end - start], shadow.waiting[end - start :]
        return self._chunk(shadow, start, shadow.job.sequence.tokens[start + 1 : end + 1], hidden)

    def _chunk(self, shadow: _Shadow, start: int, tokens: list[int], hidden: list[Array]) -> Chunk:
        """Each row has the next token's inputs, such as a picture's features, but its own place."""
        inputs, end, io = shadow.job.inputs, start + len(tokens), self._io
        extras = inputs.extras(start + 1, end + 1) | {str(io.hidden_input): np.stack(hidden)[None]}
        if io.positions in extras:
            extras[io.positions] = inputs.extras(start, end)[io.positions]
        start, end = start - shadow.first, end - shadow.first
        shadow.tokens[start:] = tokens
        return Chunk(shadow.lane, shadow.tokens, start, end, {FULL: shadow.pages}, extras=extras)


def _want(shadow: _Shadow) -> Want:
    """The penalties count the tokens that the head was fed, which start later than the answer's."""
    want = shadow.want()
    start = max(0, want.penalties.answer_start - shadow.first - 1)
    return want._replace(penalties=want.penalties._replace(answer_start=start))
