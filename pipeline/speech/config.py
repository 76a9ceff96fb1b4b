"""A speech model's `generation_config.json`, read as transformers reads it for Whisper."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from greenroom.pipeline.package.layouts.generation import PlainDecoding
from greenroom.pipeline.package.settings import Section, Unsupported, read_as

GENERATION_CONFIG = "generation_config.json"


class _Forced(Section):
    """Pairs of a place in the prompt and its token. A null token is left open."""

    forced_decoder_ids: list[tuple[NonNegativeInt, NonNegativeInt | None]] | None = None

    @model_validator(mode="after")
    def _refuse_gaps(self) -> Self:
        places = [place for place, _ in self.forced_decoder_ids or ()]
        if places[:1] == [1] and places != list(range(1, len(places) + 1)):
            raise ValueError(f"forced_decoder_ids must fill consecutive places, not {places}")
        return self

    @property
    def forced(self) -> list[int | None]:
        """What follows the start token. transformers drops a list that begins anywhere else."""
        pairs = self.forced_decoder_ids
        return [token for _, token in pairs] if pairs and pairs[0][0] == 1 else []


class SpeechConfig(_Forced, PlainDecoding):
    """`do_sample` and `temperature` are not read: transformers overrides both for Whisper."""

    decoder_start_token_id: NonNegativeInt
    no_timestamps_token_id: PositiveInt
    lang_to_id: dict[str, NonNegativeInt] = Field(default={})  # none: it knows only English
    task_to_id: dict[str, NonNegativeInt] = Field(default={})

    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    return_timestamps: bool = False
    condition_on_prev_tokens: Unsupported = None

    suppress_tokens: list[NonNegativeInt] = Field(default=[])
    begin_suppress_tokens: list[NonNegativeInt] = Field(default=[])
    max_initial_timestamp_index: NonNegativeInt | None = None
    max_length: PositiveInt | None = None  # for Whisper, the prompt does not count
    max_new_tokens: PositiveInt | None = None
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)

    # When a window is tried again, and how.
    compression_ratio_threshold: float | None = None  # of the tokens' ids, not of the text
    logprob_threshold: float = -1
    no_speech_threshold: float = 0.6
    top_k: int = Field(default=50, ge=0, lt=2**31)
    top_p: float = Field(default=1, gt=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)

    @staticmethod
    def read(folder: Path) -> "SpeechConfig":
        config = read_as(SpeechConfig, folder, GENERATION_CONFIG)
        if config.language or config.task:
            return config.model_copy(update={"forced_decoder_ids": None})
        if config.forced_decoder_ids is None:
            return config.model_copy(update=dict(read_as(_Forced, folder, "config.json")))
        return config

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        task = self.task or "transcribe"
        if (self.lang_to_id or self.task_to_id) and task not in self.task_to_id:
            raise ValueError(f"task_to_id has no `{task}`")
        if not self.task_to_id and task != "transcribe":
            raise ValueError(f"task: a model that knows only English cannot {task}")
        return self

    @property
    def earlier_text(self) -> int:
        return self.no_timestamps_token_id - 2

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def highest_token(self) -> int:
        named = (*self.lang_to_id.values(), *self.task_to_id.values(), self.decoder_start_token_id)
        listed = (*self.suppress_tokens, *self.begin_suppress_tokens, *filter(None, self.forced))
        return max(self.first_timestamp, *named, *listed)
