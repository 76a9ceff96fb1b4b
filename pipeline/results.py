"""What a request gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from greenroom.pipeline.decode.job import FinishReason
from greenroom.pipeline.decode.sampling.sampler import TokenLogprob


@dataclass(frozen=True, kw_only=True)
class Result:
    """One whole answer. The step counts are of decode steps, so n tokens make n - 1."""

    text: str
    reasoning: str | None  # what the model thought before its text, if anything
    tokens: list[int]
    input_ids: list[int]
    finish_reason: FinishReason
    backend: str
    device: str
    captured_steps: int
    eager_steps: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int  # of the drafted ones; each spared a step
    first_token_s: float
    decode_tok_s: float
    logprobs: list[TokenLogprob] | None
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class AlignedResult(Result):
    token_ends: list[int]  # each as a frame of the encoder


class Tally(NamedTuple):
    """Of an answer so far: what only the service's protocols report."""

    cached_tokens: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0  # among those
    stop_string: str | None = None


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One item of a stream. The texts of an answer's pieces join to its result's text.

    So does their reasoning.
    """

    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    # Of the prompt's tokens after the first. Only on an answer's first piece, when asked for.
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    index: int = 0  # which answer, with n > 1
    progress: tuple[int, int] | None = None  # tiles encoded, of how many
    result: Result | None = None  # on an answer's last piece
    tally: Tally = field(default_factory=Tally)
