"""Tokens that a model's own configuration rules out: always, at first, or as timestamps."""

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.kernels.draw import mask_of
from greenroom.pipeline.decode.sampling.settings import Sampling


class TokenRules:
    """With timestamps, an answer is spans of `start text end`, and its times never run backwards.

    Timestamps are the vocabulary's last tokens, and text is all that precedes the stop tokens.
    """

    def __init__(self, settings: Sampling, vocabulary: int) -> None:
        self._settings = settings
        self._vocabulary = vocabulary
        self._suppressed = np.array(settings.suppressed_tokens, np.intp)
        self._answer: list[int] = []

    @staticmethod
    def of(settings: Sampling, vocabulary: int) -> "TokenRules | None":
        suppresses = settings.suppressed_tokens or settings.suppressed_openings
        return TokenRules(settings, vocabulary) if suppresses or settings.first_timestamp else None

    def accept(self, token: int) -> None:
        self._answer.append(token)

    def allowed(self, *, is_opening: bool) -> Array:
        """As `Want.allowed` has it. Only timestamps depend on the tokens so far."""
        is_allowed = np.ones(self._vocabulary, bool)
        is_allowed[self._suppressed] = False
        if is_opening:
            is_allowed[self._settings.suppressed_openings] = False
        if first := self._settings.first_timestamp:
            self._forbid_misplaced(is_allowed, first)
        return mask_of(is_allowed)

    def _forbid_misplaced(self, is_allowed: Array, first: int) -> None:
        answer, settings = self._answer, self._settings
        if not answer:
            is_allowed[:first] = False
            if settings.latest_opening is not None:
                is_allowed[settings.latest_opening + 1 :] = False
            return
        latest = max(answer)
        if answer[-1] < first:  # inside a span, which must end after it began
            is_allowed[first : latest + 1] = False
        elif len(answer) == 1 or answer[-2] >= first:  # a span has just begun
            is_allowed[first:] = False
        else:  # a span has just ended: stop, or begin the next
            is_allowed[: min(settings.stop_tokens, default=first)] = False
            is_allowed[first:latest] = False
            return
        if latest < settings.speech_until:
            is_allowed[settings.stop_tokens] = False
