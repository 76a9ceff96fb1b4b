"""Choosing one answer's tokens."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import Draw, draw_key
from greenroom.kernels.host_draw import draw_on_host
from greenroom.pipeline.backends.seams import Picker
from greenroom.pipeline.decode.sampling.grammar import Constraint
from greenroom.pipeline.decode.sampling.rules import TokenRules
from greenroom.pipeline.decode.sampling.settings import Sampling


class TokenLogprob(TypedDict):
    """Of the model's own distribution, before any penalty, filter or temperature."""

    token: int
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class Sampler:
    """Greedy and temperature draws are left to the back end; all else happens here, on the host."""

    def __init__(
        self,
        settings: Sampling,
        prompt: Sequence[int],
        banned: Sequence[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.settings = settings
        self.constraint = constraint
        self.last_logprob: TokenLogprob | None = None
        self._position = len(prompt)
        self._banned = banned
        self._rules = TokenRules.of(settings)
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

        # Every token seen so far, and how often the answer has it. Kept only for the penalties.
        self._has_counts = bool(settings.presence_penalty or settings.frequency_penalty)
        self._has_penalties = self._has_counts or settings.repetition_penalty != 1
        self._seen = np.unique(np.array(prompt if self._has_penalties else [], np.intp))
        self._counts = np.zeros(len(self._seen), np.float32)

        is_filtered = settings.temperature and (
            settings.top_k or settings.top_p < 1 or settings.min_p
        )
        self._is_adjusted = self._has_penalties or settings.logit_bias or constraint or self._rules
        is_plain = not (is_filtered or self._is_adjusted) and settings.logprobs is None
        self.picker: Picker | None = None if is_plain else self.pick

    @property
    def draw(self) -> Draw:
        """For the next token."""
        s = self.settings
        if s.temperature == 0:
            return Draw()
        return Draw(s.temperature, draw_key(s.seed, self._position), s.top_k, s.top_p, s.min_p)

    def pick(self, logits: Array) -> int:
        adjusted = self._adjusted(logits) if self._is_adjusted else logits
        token = draw_on_host(adjusted, self.draw, self._banned)
        if self.settings.logprobs is not None:
            self.last_logprob = token_logprob(logits, token, self.settings.logprobs)
        return token

    def accept(self, token: int) -> None:
        self._position += 1
        if self.constraint:
            self.constraint.accept(token)
        if self._rules:
            self._rules.accept(token)
        if self._has_penalties:
            if (found := self._seen == token).any():
                self._counts[found.argmax()] += 1
            else:
                self._seen = np.append(self._seen, token)
                self._counts = np.append(self._counts, np.float32(1))

    def _adjusted(self, logits: Array) -> Array:
        s, logits = self.settings, logits.copy()
        if self._has_penalties:
            seen = logits[self._seen]
            if s.repetition_penalty != 1:
                seen = np.where(seen > 0, seen / s.repetition_penalty, seen * s.repetition_penalty)
            if self._has_counts:
                seen -= s.frequency_penalty * self._counts + s.presence_penalty * np.sign(
                    self._counts
                )
            logits[self._seen] = seen
        if s.logit_bias:
            logits[self._biased] += self._biases
        if self.constraint:
            self.constraint.mask(logits)
        if self._rules:
            self._rules.mask(logits)
        return logits


def token_logprob(logits: Array, token: int, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    top = np.argpartition(logprobs, -count)[-count:] if count else np.empty(0, np.intp)
    top = top[np.argsort(-logprobs[top], kind="stable")]
    return TokenLogprob(
        token=token,
        logprob=float(logprobs[token]),
        top_tokens=top.tolist(),
        top_logprobs=logprobs[top].tolist(),
    )
