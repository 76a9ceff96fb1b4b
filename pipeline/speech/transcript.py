"""What a transcription gives back. Times are seconds from the start of the recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    tokens: list[int]  # as the model gave them, with its timestamps and its end-of-text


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
