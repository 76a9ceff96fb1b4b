"""What a transcription gives back. Times are seconds from the start of the recording."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Word:
    word: str  # with the space before it, if it has one
    start: float
    end: float
    probability: float  # the mean of its tokens'


@dataclass(frozen=True)
class Cue:
    """A subtitle."""

    start: float
    end: float
    text: str  # of one line or two


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    tokens: list[int]  # as the model gave them, with its timestamps and its end-of-text
    # Each of these is there only if it was asked for.
    words: list[Word] | None = field(default=None, kw_only=True)
    cues: list[Cue] | None = field(default=None, kw_only=True)
    channel: int | None = field(default=None, kw_only=True)  # counted from 1


@dataclass(frozen=True)
class ScoredSegment(Segment):
    """As Whisper reports it: without the end-of-text, and with the figures of its window."""

    seek: int  # where the window began, in frames of the spectrogram
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    tokens: list[int]
    language: str | None  # None if none was given and nothing was said
    duration: float
    segments: list[Segment]

    @staticmethod
    def of(segments: list[Segment], language: str | None, duration: float) -> "Transcript":
        return Transcript(
            text="".join(segment.text for segment in segments),
            tokens=[token for segment in segments for token in segment.tokens],
            language=language,
            duration=duration,
            segments=segments,
        )


@dataclass(frozen=True, kw_only=True)
class TranscriptPiece:
    """One item of a stream: the segments of a window."""

    segments: list[Segment]
    progress: tuple[float, float | None]  # seconds heard, of how many if the file says
    result: Transcript | None = None  # on the last piece


def described(segment: Segment, *, with_tokens: bool) -> dict[str, Any]:
    """As JSON, without what was not asked for."""
    fields = asdict(segment) | ({} if with_tokens else {"tokens": None})
    return {name: value for name, value in fields.items() if value is not None}
