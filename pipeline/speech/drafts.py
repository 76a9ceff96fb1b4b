"""A try at a window, and whether it will do: Whisper's tests of compression and of confidence."""

import re
import zlib
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from greenroom.pipeline.results import AlignedResult, Result
from greenroom.pipeline.speech.config import SpeechConfig
from greenroom.pipeline.speech.segments import Segmenter

TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MAX_COMPRESSION = 2.4  # of text; prose stays under 2
_LEAST_REPEATS = 3


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    text: str
    temperature: float
    logprobs: list[float]
    is_finished: bool  # the model stopped, or at least closed a span before it was cut off
    token_ends: list[int] | None = None  # as frames of the encoder, if it was aligned

    @staticmethod
    def of(answer: Result, temperature: float, segmenter: Segmenter) -> "Draft":
        """Of an answer that was cut off, only the closed spans count, if there are any."""
        has_ended = answer.finish_reason == "stop"
        finished = answer.tokens if has_ended else segmenter.closed_spans(answer.tokens)
        tokens = finished or answer.tokens
        logprobs = [entry["logprob"] for entry in (answer.logprobs or [])[: len(tokens)]]
        ends = answer.token_ends if isinstance(answer, AlignedResult) else None
        text = segmenter.text(tokens).strip()
        return Draft(tokens, text, temperature, logprobs, bool(finished), ends)

    @property
    def avg_logprob(self) -> float:
        return fmean(self.logprobs)

    @property
    def compression_ratio(self) -> float:
        return _compression(self.text.encode())

    def is_repetitive(self, config: SpeechConfig) -> bool:
        if config.compression_ratio_threshold is None:
            return self.compression_ratio > _MAX_COMPRESSION
        ids = np.array(self.tokens).astype("<u2").tobytes()
        return _compression(ids) > config.compression_ratio_threshold

    def is_guess(self, config: SpeechConfig) -> bool:
        return self.avg_logprob < config.logprob_threshold

    def confirms(self, other: "Draft") -> bool:
        """People repeat themselves too, but a loop seldom ends at the same word twice."""
        return self.is_finished and other.is_finished and self._words == other._words

    @property
    def _words(self) -> list[str]:
        return re.findall(r"\w+", self.text.lower())


def without_loop(tokens: list[int]) -> list[int]:
    """Up to the end of the first round of its longest loop, if it has one."""
    ids, longest, end = np.array(tokens), 0, len(tokens)
    for period in range(1, len(ids) // _LEAST_REPEATS + 1):
        breaks = np.flatnonzero(np.r_[True, ids[period:] != ids[:-period], True])
        repeated = np.diff(breaks) - 1
        if (length := repeated.max()) > longest and length >= (_LEAST_REPEATS - 1) * period:
            longest, end = length, breaks[repeated.argmax()] + period
    return tokens[:end]


def _compression(data: bytes) -> float:
    return len(data) / len(zlib.compress(data))
