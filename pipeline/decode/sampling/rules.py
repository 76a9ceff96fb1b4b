"""Tokens that a model's own configuration rules out: always, at first, or as timestamps."""

import numpy as np

from greenroom.kernels.arrays import Array
from greenroom.pipeline.decode.sampling.settings import Sampling


class TokenRules:
    """With timestamps, an answer is spans of `start text end`, and its times never run backwards.

    Timestamps are the vocabulary's last tokens, and text is all that precedes the stop tokens.
    """

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._suppressed = np.array(settings.suppressed_tokens, np.intp)
        self._answer: list[int] = []

    @staticmethod
    def of(settings: Sampling) -> "TokenRules | None":
        suppresses = settings.suppressed_tokens or settings.suppressed_openings
        return TokenRules(settings) if suppresses or settings.first_timestamp else None

    def accept(self, token: int) -> None:
        self._answer.append(token)

    def mask(self, logits: Array) -> None:
        logits[self._suppressed] = -np.inf
        if not self._answer:
            logits[self._settings.suppressed_openings] = -np.inf
        if first := self._settings.first_timestamp:
            self._mask_misplaced(logits, first)
            # A time's probability is spread over its neighbours, so they compete as one.
            if np.logaddexp.reduce(logits[first:]) > logits[:first].max():
                logits[:first] = -np.inf

    def _mask_misplaced(self, logits: Array, first: int) -> None:
        answer, settings = self._answer, self._settings
        if not answer:
            logits[:first] = -np.inf
            if settings.latest_opening is not None:
                logits[settings.latest_opening + 1 :] = -np.inf
            return
        latest = max(answer)
        if answer[-1] < first:  # inside a span, which must end after it began
            logits[first : latest + 1] = -np.inf
        elif len(answer) == 1 or answer[-2] >= first:  # a span has just begun
            logits[first:] = -np.inf
        else:  # a span has just ended: stop, or begin the next
            logits[: min(settings.stop_tokens, default=first)] = -np.inf
            logits[first:latest] = -np.inf
