"""What a caller may ask of a transcription."""

from collections.abc import Mapping
from typing import Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from greenroom.pipeline.errors import InputError, one_line

SpeechTask = Literal["transcribe", "translate"]


class TranscriptionOptions(TypedDict, total=False):
    """The keywords of `transcribe` and its kin. None means the default."""

    language: str | None
    task: SpeechTask | None
    prompt: str | None
    temperature: float | None
    timestamps: bool | None
    word_timestamps: bool | None
    subtitles: bool | None
    track: int | None
    split_channels: bool | None


class SpeechOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    language: str | None = None
    task: SpeechTask | None = None
    prompt: str = Field(default="", max_length=16_384)  # its tokens are counted later
    temperature: float = Field(default=0, ge=0, le=1)
    timestamps: bool = False
    word_timestamps: bool = False
    subtitles: bool = False
    track: int | None = Field(default=None, ge=1, lt=2**31)
    split_channels: bool = False

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        given = {name: value for name, value in options.items() if value is not None}
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise InputError(f"{unknown[0]}: unknown option")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(one_line(error)) from None

    @property
    def needs_words(self) -> bool:
        return self.word_timestamps or self.subtitles

    @property
    def is_timed(self) -> bool:
        """Two channels' segments need times to take turns by."""
        return self.timestamps or self.needs_words or self.split_channels
