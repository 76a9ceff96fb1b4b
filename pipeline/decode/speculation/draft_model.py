"""Drafts from a smaller model, which draws with the same noise, so that it often agrees."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Want
from greenroom.pipeline.backends.seams import Chunk, PipelineDecoderComponent
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.scheduler import Scheduler
from greenroom.pipeline.decode.sequence import Sequence as Tokens
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Odds, Price, Proposer

_ANY, _PRIOR = None, 0.7  # a guess whose confidence is not yet known
_CONFIDENCE_KINDS = 5


@dataclass(eq=False)
class _Shadow:
    """An answer as the smaller model follows it."""

    job: Job
    sequence: Tokens
    seen: int = 0  # of the answer's own tokens
    odds: Odds = field(default_factory=Odds)
    # Of the latest draft:
    draft: Draft = field(default_factory=Draft)
    kinds: list[int] = field(default_factory=list)
    ahead: Sampler | None = None  # has accepted its tokens; None once it cannot go on


class DraftModel(Proposer):
    """It has blocks and a scheduler of its own. `unknown` are tokens that it must not be fed."""

    def __init__(
        self,
        decoder: PipelineDecoderComponent,
        vocabulary: int,
        unknown: Collection[int],
        *,
        share_prefixes: bool,
    ) -> None:
        self.scheduler = Scheduler.of(decoder, share_prefixes=share_prefixes)
        self._decoder, self._vocabulary, self._unknown = decoder, vocabulary, unknown
        self._shadows: dict[int, _Shadow] = {}
        self._step_seconds = 0.0

    def promise(self, job: Job) -> float:
        is_too_long = len(job.sequence.tokens) + MAX_DEPTH >= self.scheduler.max_length
        if is_too_long or not job.sampler.can_look_ahead:
            return 0
        shadow = self._shadows.get(job.sequence.id)
        return shadow.odds.of(_ANY, _PRIOR) if shadow else _PRIOR

    def propose(self, jobs: Sequence[Job], price: Price) -> list[Draft]:
        for shadow in list(self._shadows.values()):
            self._follow(shadow)
        asked = [self._shadows.get(job.sequence.id) or self._start(job) for job in jobs]
        going = list(filter(None, asked))
        tokens, seconds = float(price.answers), price.seconds
        for depth in range(MAX_DEPTH):
            rate, cost = tokens / seconds, self._step_seconds + price.row_seconds * len(going)
            hopes = {s: s.draft.chance * s.odds.of(_ANY, _PRIOR) for s in going}
            if sum(hopes.values()) <= rate * cost:
                for shadow in going if not depth else ():
                    shadow.odds.fade(_ANY)
                self._step_seconds *= 0.99  # in case it was timed at a bad moment
                break
            going = [s for s in going if hopes[s] > rate * price.row_seconds]
            drawn = self._deepen(going) if depth else self._catch_up()
            going = [shadow for shadow in going if shadow in drawn]
            tokens, seconds = tokens + sum(s.draft.chance for s in going), seconds + cost
            going = [shadow for shadow in going if shadow.ahead]
        return [shadow.draft if shadow else Draft() for shadow in asked]

    def forget(self, job: Job) -> None:
        if shadow := self._shadows.pop(job.sequence.id, None):
            self.scheduler.remove(shadow.sequence)

    def _start(self, job: Job) -> _Shadow | None:
        own = job.sequence
        if not (tokens := self._known(own.tokens)):
            return None
        hashes = [(0, digest) for _, digest in own.media]  # they keep clients' prefixes apart
        self.scheduler.add(sequence := Tokens(own.id, tokens, len(tokens), hashes))
        return self._shadows.setdefault(own.id, _Shadow(job, sequence, len(own.tokens)))

    def _follow(self, shadow: _Shadow) -> None:
        """Learn from the answer's new tokens, and keep what was computed of those it guessed."""
        sequence, news = shadow.sequence, shadow.job.sequence.tokens[shadow.seen :]
        agreed = len(sequence.tokens)
        for guess, kind, token in zip(shadow.draft.tokens, shadow.kinds, news, strict=False):
            shadow.odds.note(kind, guess == token)
            shadow.odds.note(_ANY, guess == token)
            if guess != token:
                break
            agreed += 1
        shadow.seen, shadow.draft, shadow.kinds = shadow.seen + len(news), Draft(), []
        sequence.tokens += self._known(news)
        last = len(sequence.tokens) - 1  # which must be fed, for its logits
        if sequence.computed > last or last + MAX_DEPTH >= self.scheduler.max_length:
            self.forget(shadow.job)
        elif sequence.scheduled > sequence.computed:
            self.scheduler.settle(sequence, min(agreed, sequence.scheduled, last))

    def _catch_up(self) -> list[_Shadow]:
        """One step, so a long prompt is taken in over several, while its answer goes on."""
        parts = self.scheduler.schedule()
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
        """Returns those whose draft has grown."""
        if not rows:
            return []
        began = time.perf_counter()
        picks = self._decoder.step([self._chunk(*each) for each in rows]).picks()
        if all(end - start <= 2 for _, start, end in rows):
            taken = time.perf_counter() - began
            self._step_seconds += (
                min(taken, 2 * self._step_seconds or taken) - self._step_seconds
            ) / 4
        drawing = [shadow for shadow, *_ in rows if shadow.ahead]
        return [s for s, pick in zip(drawing, picks, strict=True) if self._extend(s, pick)]

    def _chunk(self, shadow: _Shadow, start: int, end: int) -> Chunk:
        sequence, drafted = shadow.sequence, shadow.draft.tokens
        wants = (
            [self._fitted(shadow.ahead.want(shadow.seen + len(drafted)))] if shadow.ahead else []
        )
        held = sequence.pages, sequence.states
        return Chunk(sequence.lane, sequence.tokens + drafted, start, end, *held, wants=wants)

    def _extend(self, shadow: _Shadow, pick: Array) -> bool:
        assert shadow.ahead
        token, confidence = int(pick[0]), math.exp(pick[1])
        if not (0 <= token < shadow.ahead.vocabulary and confidence <= 1):
            return False
        shadow.kinds.append(kind := int(confidence * _CONFIDENCE_KINDS))
        shadow.draft.append(token, shadow.odds.of(kind, prior=0.25 + 0.7 * confidence))
        if token in self._unknown or not shadow.ahead.goes_on_after(token):
            shadow.ahead = None
        return True

    def _fitted(self, want: Want) -> Want:
        """Models with one tokenizer may pad their vocabularies to different sizes."""
        bias, allowed = want.bias, want.allowed
        if bias is not None and len(bias) != self._vocabulary:
            bias = None
        if allowed is not None:
            words = -(-self._vocabulary // 32)
            allowed = np.pad(allowed[:words], (0, max(0, words - len(allowed))))
        return want._replace(bias=bias, allowed=allowed, alternatives=0, scores_adjusted=True)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [t for t in tokens if t < self._vocabulary and t not in self._unknown]
