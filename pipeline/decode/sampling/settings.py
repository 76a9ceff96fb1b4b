"""How one answer is to be sampled, and when it ends."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from greenroom.kernels.draw import MAX_ALTERNATIVES


class Sampling(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**31)  # before any of the `stop_tokens`
    temperature: float = Field(default=0, ge=0, le=100)
    top_k: int = Field(default=0, ge=0, lt=2**31)
    top_p: float = Field(default=1, gt=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-100, le=100)
    frequency_penalty: float = Field(default=0, ge=-100, le=100)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int = Field(default=0, ge=-(2**63), lt=2**64)
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    stop_tokens: list[NonNegativeInt] = Field(default=[], max_length=1024)
    grammar: str | None = None  # in llguidance's form

    # These come from a model's own configuration, never from a caller. See `TokenRules`.
    suppressed_tokens: list[NonNegativeInt] = []
    suppressed_openings: list[NonNegativeInt] = []  # may not be an answer's first token
    scores_adjusted: bool = False  # `logprobs` are of what the rules leave, as Whisper's are
    first_timestamp: int | None = None  # the token of time zero; None asks for no timestamps
    latest_opening: int | None = None  # the last timestamp that an answer may begin with
    speech_until: int = 0  # a span that begins before this timestamp must be finished
    aligned_frames: int | None = None  # find where each token ends, among the first so many frames
