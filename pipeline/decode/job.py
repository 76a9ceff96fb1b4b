"""One answer as the decode loop holds it, and what the loop tells of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from greenroom.kernels.draw import Want
from greenroom.pipeline.decode.aligner import Aligner
from greenroom.pipeline.decode.inputs import SequenceInputs
from greenroom.pipeline.decode.sampling.sampler import Sampler, TokenLogprob
from greenroom.pipeline.decode.sequence import Sequence
from greenroom.pipeline.errors import GreenroomError

FinishReason = Literal["stop", "length"]


@dataclass
class Update:
    """What happened to a request since its last update."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    captured_steps: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finish_reason: FinishReason | None = None
    token_ends: list[int] | None = None  # of the whole answer, on the last update of an aligned one


@dataclass(eq=False)
class Job:
    sequence: Sequence
    sampler: Sampler
    inputs: SequenceInputs
    send: Callable[[Update | GreenroomError], None]
    flush_seconds: float | None = None  # for a caller who does not watch the tokens come
    aligner: Aligner | None = None
    unsent: Update = field(default_factory=Update)
    flush_at: float = 0  # so the first token goes at once
    draft_wants: list[Want] = field(default_factory=list)  # of the rows of its latest draft
