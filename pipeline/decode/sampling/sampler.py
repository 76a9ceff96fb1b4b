"""What one answer asks of each of its rows of logits. The back end does the choosing."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Self, TypedDict

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import NO_TOKEN, Draw, Penalties, Want, draw_key, mask_of
from greenroom.pipeline.decode.sampling.grammar import Constraint
from greenroom.pipeline.decode.sampling.rules import TokenRules
from greenroom.pipeline.decode.sampling.settings import Sampling
from greenroom.pipeline.errors import InputError


class TokenLogprob(TypedDict):
    """Of the model's own distribution, before any penalty, filter or temperature."""

    token: int
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class Sampler:
    def __init__(
        self,
        settings: Sampling,
        prompt_len: int,
        vocabulary: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings = settings
        self.constraint = constraint
        # Whether it must have accepted a token before it can say what it wants of the next.
        self.follows_tokens = bool(constraint or settings.first_timestamp)
        self.can_look_ahead = not settings.first_timestamp
        self.vocabulary = vocabulary
        self._prompt_len = prompt_len
        self._rules = TokenRules.of(settings, vocabulary)

    def want(self, position: int) -> Want:
        """For the token at this position."""
        s, want = self.settings, self._usual
        if s.temperature:
            draw = Draw(s.temperature, draw_key(s.seed, position), s.top_k, s.top_p, s.min_p)
            want = want._replace(draw=draw)
        masks = [self.constraint.allowed()] if self.constraint else []
        if self._rules:
            masks.append(self._rules.allowed(is_opening=position == self._prompt_len))
        if position < self._prompt_len + s.min_tokens:
            masks.append(self._all_but_stops)
        return want._replace(allowed=np.bitwise_and.reduce(masks)) if masks else want

    def want_score_of(self, token: int) -> Want:
        """For a token of the prompt."""
        return Want(alternatives=self.settings.prompt_logprobs or 0, scored=token)

    def accept(self, token: int) -> None:
        if self.constraint:
            self.constraint.accept(token)
        if self._rules:
            self._rules.accept(token)

    def wants_after(self, draft: list[int], position: int) -> list[Want]:
        """For what follows each token of a draft at `position`, as far as the answer could go."""
        ahead, wants = self.fork(), []
        for token in draft if self.can_look_ahead else ():
            if not ahead.goes_on_after(token):
                break
            wants.append(ahead.want(position := position + 1))
        return wants

    def fork(self) -> Self:
        """One to try guesses on, by `goes_on_after`."""
        ahead = copy.copy(self)
        ahead.constraint = self.constraint and self.constraint.fork()
        return ahead

    def goes_on_after(self, guess: int) -> bool:
        """Accept it, and tell whether another token could follow."""
        if guess in self.settings.stop_tokens or not self.constraint:
            return guess not in self.settings.stop_tokens
        with suppress(InputError):
            self.constraint.accept(guess)
            return not self.constraint.is_complete and self.constraint.allowed() is not None
        return False

    @cached_property
    def _all_but_stops(self) -> Array:
        return mask_of(np.isin(np.arange(self.vocabulary), self.settings.stop_tokens, invert=True))

    @cached_property
    def _usual(self) -> Want:
        """Made late, since a bias is as large as the vocabulary and the queue may be long."""
        s, bias = self.settings, None
        if s.logit_bias:
            bias = np.zeros(self.vocabulary, np.float32)
            bias[list(s.logit_bias)] = list(s.logit_bias.values())
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        return Want(
            penalties=Penalties(*penalties, answer_start=self._prompt_len),
            bias=bias,
            # A time's probability is spread over its neighbours, so they compete as one.
            rivals_from=s.first_timestamp or 0,
            alternatives=-1 if s.logprobs is None else s.logprobs,
            scores_adjusted=s.scores_adjusted,
        )


def token_logprob(pick: Array, token: int, alternatives: int) -> TokenLogprob:
    """From a row of a step's picks."""
    tokens, logprobs = pick[2:].reshape(2, -1)[:, :alternatives]
    exists = tokens != NO_TOKEN
    return TokenLogprob(
        token=token,
        logprob=float(pick[1]),
        top_tokens=tokens[exists].astype(int).tolist(),
        top_logprobs=logprobs[exists].tolist(),
    )
