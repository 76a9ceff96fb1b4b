"""/v1/audio/transcriptions and /v1/audio/translations."""

import io
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal, get_args

from pydantic import ConfigDict, Field, InstanceOf, WithJsonSchema

from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.speech import subtitles
from greenroom.pipeline.speech.options import SpeechOptions, SpeechTask
from greenroom.pipeline.speech.subtitles import Subtitles
from greenroom.pipeline.speech.transcript import Segment, Transcript, TranscriptPiece, described
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Exchange
from greenroom.protocols.parameters import Body, invalid, unsupported

MAX_RECORDING_SECONDS = 6 * 3600

TRANSCRIPTIONS = "/v1/audio/transcriptions"
TRANSLATIONS = "/v1/audio/translations"
# The endpoints that take a form with a recording, and the task of each. None is the model's own.
UPLOADS: dict[str, SpeechTask | None] = {TRANSCRIPTIONS: None, TRANSLATIONS: "translate"}
LIST_FIELDS = ("timestamp_granularities", "include")


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # a form has only strings
    neutral = {"chunking_strategy": "auto"}  # noqa: RUF012

    file: Annotated[InstanceOf[io.IOBase], WithJsonSchema({"type": "string", "format": "binary"})]
    language: str = Field(default="", max_length=32)
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(default=0, ge=0, le=1)
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default=[])

    # Beyond OpenAI's.
    include: list[Literal["subtitles"]] = Field(
        default=[], description="`subtitles` adds the text of an SRT and of a VTT file to JSON."
    )
    track: int | None = Field(default=None, ge=1, lt=2**31)
    split_channels: bool = False

    def options(self, task: SpeechTask | None) -> SpeechOptions:
        form, has_words = self.response_format, "word" in self.timestamp_granularities
        if self.stream and form in get_args(Subtitles):
            raise unsupported("stream", f"with {form}, it")
        if has_words and not (self.stream or form == "verbose_json"):
            raise invalid("timestamp_granularities", "word needs the response_format verbose_json")
        if self.include and not (self.stream or form.endswith("json")):
            raise invalid("include", "it needs the response_format json or verbose_json")
        shared = self.model_dump(include=set(SpeechOptions.model_fields))
        timing = {"timestamps": form == "verbose_json", "word_timestamps": has_words}
        has_cues = form in get_args(Subtitles) or "subtitles" in self.include
        return SpeechOptions.of(shared | timing | {"task": task, "subtitles": has_cues})


class Transcription(Exchange):
    def __init__(
        self,
        transcriber: Transcriber,
        body: TranscriptionBody,
        task: SpeechTask | None,
        trace: Trace,
    ) -> None:
        self.streams = body.stream
        self._transcriber = transcriber
        self._body = body
        self._options = body.options(task)
        self._trace = trace
        self._is_verbose = body.response_format == "verbose_json"

    async def whole(self) -> Json | str:
        async with aclosing(self._pieces()) as pieces:
            [transcript] = [piece.result async for piece in pieces if piece.result]
        match self._body.response_format:
            case "text":
                return transcript.text.strip() + "\n"
            case "srt" | "vtt" as form:
                return _file(transcript, form)
            case "json":
                return self._summary(transcript)
            case "verbose_json":
                return self._details(transcript) | self._summary(transcript)

    async def chunks(self) -> AsyncGenerator[Json]:
        """No chunk comes before a first stretch is read, so a bad file gets its own status."""
        count = 0
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                heard, total = piece.progress
                event = {"type": "transcript.text.delta", "progress": heard, "duration": total}
                for segment in (spoken := _spoken(piece.segments)):
                    delta = segment.text if count else segment.text.lstrip()
                    yield event | {"delta": delta, "segment": self._segment(segment, count)}
                    count += 1
                if result := piece.result:
                    facts: Json = {"language": result.language or "", "duration": result.duration}
                    facts["stages"] = self._trace.seconds
                    yield {"type": "transcript.text.done", **facts, **self._summary(result)}
                elif heard and not spoken:
                    yield event | {"delta": ""}

    def _summary(self, transcript: Transcript) -> Json:
        text = "".join(segment.text for segment in _spoken(transcript.segments)).lstrip()
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        summary: Json = {"text": text, "usage": usage}
        if "subtitles" in self._body.include:
            summary["subtitles"] = {form: _file(transcript, form) for form in get_args(Subtitles)}
        return summary

    def _details(self, transcript: Transcript) -> Json:
        model, spoken = self._transcriber.model, _spoken(transcript.segments)
        segments = [self._segment(segment, number) for number, segment in enumerate(spoken)]
        details: Json = {
            "task": "translate" if model.translates(self._options) else "transcribe",
            "language": transcript.language or "",
            "duration": transcript.duration,
            "segments": segments,
        }
        if self._options.word_timestamps:  # OpenAI's have no spaces
            words = (word for segment in segments for word in segment["words"])
            details["words"] = [word | {"word": word["word"].strip()} for word in words]
        return details

    def _segment(self, segment: Segment, number: int) -> Json:
        return {"id": number, **described(segment, with_tokens=self._is_verbose)}

    async def _pieces(self) -> AsyncGenerator[TranscriptPiece]:
        sound = Sound("the file", self._body.file, max_seconds=MAX_RECORDING_SECONDS)
        pieces = self._transcriber.stream(
            sound, self._options, scored=self._is_verbose, trace=self._trace
        )
        async with aclosing(pieces):
            async for piece in pieces:
                sound.check_length(piece.progress[1] or 0)  # at once, where the header tells it
                yield piece


def _spoken(segments: list[Segment]) -> list[Segment]:
    return [segment for segment in segments if subtitles.line(segment.text)]


def _file(transcript: Transcript, form: Subtitles) -> str:
    return "".join(subtitles.written(subtitles.cues_of(transcript.segments), form))
