"""What proposers share that run a decoder of their own: how they draw, learn, and when they stop.

They draw with the answer's own noise, so that they often agree with it.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Want
from greenroom.pipeline.backends.seams import Chunk, Outcome, PipelineDecoderComponent
from greenroom.pipeline.decode.job import Job
from greenroom.pipeline.decode.sampling.sampler import Sampler
from greenroom.pipeline.decode.speculation.proposer import MAX_DEPTH, Draft, Odds, Price, Proposer

_ANY = None  # a guess whose confidence is not yet known
PRIOR = 0.7  # of such a guess
_CONFIDENCE_KINDS = 5


@dataclass(eq=False, kw_only=True)
class Shadow:
    """An answer as the proposer's decoder follows it."""

    job: Job
    seen: int  # of the answer's own tokens
    odds: Odds = field(default_factory=Odds)
    # Of the latest draft:
    draft: Draft = field(default_factory=Draft)
    kinds: list[int] = field(default_factory=list)
    ahead: Sampler | None = None  # has accepted its tokens; None once it cannot go on

    @property
    def chance(self) -> float:
        """That its next guess is right."""
        return self.odds.of(_ANY, PRIOR)

    def learn(self) -> tuple[list[int], int]:
        """End the draft. Returns the answer's new tokens, and how many of them it had guessed."""
        news, agreed = self.job.sequence.tokens[self.seen :], 0
        for guess, kind, token in zip(self.draft.tokens, self.kinds, news, strict=False):
            self.odds.note(kind, guess == token)
            self.odds.note(_ANY, guess == token)
            if guess != token:
                break
            agreed += 1
        self.seen, self.draft, self.kinds = self.seen + len(news), Draft(), []
        return news, agreed

    def want(self) -> Want:
        """Of its next guess."""
        assert self.ahead
        want = self.ahead.want(self.seen + len(self.draft.tokens))
        return want._replace(alternatives=0, scores_adjusted=True)


S = TypeVar("S", bound=Shadow)


class Drawing(Proposer, Generic[S]):
    """`unknown` are tokens that the decoder must not be fed."""

    def __init__(self, decoder: PipelineDecoderComponent, unknown: Collection[int] = ()) -> None:
        self._decoder, self._unknown = decoder, unknown
        self._step_seconds = 0.0

    def propose(self, jobs: Sequence[Job], price: Price) -> list[Draft]:
        asked = self._shadows_of(jobs)
        going = list(filter(None, asked))
        tokens, seconds = float(price.answers), price.seconds
        for depth in range(MAX_DEPTH):
            rate, cost = tokens / seconds, self._step_seconds + price.row_seconds * len(going)
            hopes = {s: s.draft.chance * s.chance for s in going}
            if sum(hopes.values()) <= rate * cost:
                for shadow in going if not depth else ():
                    shadow.odds.fade(_ANY)
                self._step_seconds *= 0.99  # in case it was timed at a bad moment
                break
            going = [s for s in going if hopes[s] > rate * price.row_seconds]
            drawn = self._deepen(going) if depth else self._catch_up(going)
            going = [shadow for shadow in going if shadow in drawn]
            tokens, seconds = tokens + sum(s.draft.chance for s in going), seconds + cost
            going = [shadow for shadow in going if shadow.ahead]
        return [shadow.draft if shadow else Draft() for shadow in asked]

    @abstractmethod
    def _shadows_of(self, jobs: Sequence[Job]) -> list[S | None]:
        """Each has learnt from its last draft."""

    @abstractmethod
    def _catch_up(self, shadows: Sequence[S]) -> list[S]:
        """Take in the answers' new tokens, and guess once. Returns those whose draft has grown."""

    @abstractmethod
    def _deepen(self, shadows: Sequence[S]) -> list[S]:
        """Guess again. Returns those whose draft has grown."""

    def _draw(self, drawing: Sequence[S], chunks: Sequence[Chunk]) -> tuple[list[S], Outcome]:
        """A step whose wants are these shadows'. Also returns those whose draft has grown."""
        began = time.perf_counter()
        picks = (outcome := self._decoder.step(chunks)).picks()
        if all(chunk.end - chunk.start <= 2 for chunk in chunks):
            taken = min(time.perf_counter() - began, 2 * self._step_seconds or math.inf)
            self._step_seconds += (taken - self._step_seconds) / 4
        return [s for s, pick in zip(drawing, picks, strict=True) if self._extend(s, pick)], outcome

    def _extend(self, shadow: S, pick: Array) -> bool:
        assert shadow.ahead
        token, confidence = int(pick[0]), math.exp(pick[1])
        if not (0 <= token < shadow.ahead.vocabulary and confidence <= 1):
            return False
        shadow.kinds.append(kind := int(confidence * _CONFIDENCE_KINDS))
        shadow.draft.append(token, shadow.odds.of(kind, prior=0.25 + 0.7 * confidence))
        if token in self._unknown or not shadow.ahead.goes_on_after(token):
            shadow.ahead = None
        return True
