"""/v1/audio/transcriptions."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Literal

from pydantic import ConfigDict, Field

from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.transcriber import Transcriber
from greenroom.pipeline.prompt.media.sounds import Sound
from greenroom.pipeline.speech import subtitles
from greenroom.pipeline.speech.transcript import Transcript, TranscriptPiece
from greenroom.protocols.errors import Json
from greenroom.protocols.exchange import Exchange
from greenroom.protocols.parameters import Body, unsupported

MAX_RECORDING_SECONDS = 6 * 3600


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # a form has only strings
    neutral = {"prompt": "", "chunking_strategy": "auto"}  # noqa: RUF012

    file: bytes = Field(strict=True, json_schema_extra={"format": "binary"})
    language: str = Field(default="", max_length=32)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(default=0, ge=0, le=1)
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default=[])


class Transcription(Exchange):
    def __init__(self, transcriber: Transcriber, body: TranscriptionBody, trace: Trace) -> None:
        self.streams = body.stream
        self._transcriber = transcriber
        self._body = body
        self._trace = trace
        self._is_timed = body.response_format not in ("json", "text")
        if "word" in body.timestamp_granularities:
            raise unsupported("timestamp_granularities", "word")
        if body.stream and self._is_timed:
            raise unsupported("stream", f"with {body.response_format}, it")

    async def whole(self) -> Json | str:
        async with aclosing(self._pieces()) as pieces:
            [transcript] = [piece.result async for piece in pieces if piece.result]
        text = transcript.text.strip()
        spoken = [segment for segment in transcript.segments if subtitles.line(segment)]
        match self._body.response_format:
            case "text":
                return text + "\n"
            case "srt":
                return "".join(subtitles.srt_cue(cue, n) for n, cue in enumerate(spoken, 1))
            case "vtt":
                return subtitles.VTT_HEADER + "".join(map(subtitles.vtt_cue, spoken))
            case "json":
                return {"text": text, "usage": _usage(transcript)}
            case "verbose_json":
                model = self._transcriber.model
                translates = model.translates(model.brief(self._body.language))
                return {
                    "task": "translate" if translates else "transcribe",
                    "language": transcript.language or "",
                    "duration": transcript.duration,
                    "text": text,
                    "segments": [{"id": n, **asdict(segment)} for n, segment in enumerate(spoken)],
                    "usage": _usage(transcript),
                }

    async def chunks(self) -> AsyncGenerator[Json]:
        text = ""
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                for segment in piece.segments:
                    if delta := segment.text if text else segment.text.lstrip():
                        text += delta
                        yield {"type": "transcript.text.delta", "delta": delta}
        yield {"type": "transcript.text.done", "text": text}

    async def _pieces(self) -> AsyncGenerator[TranscriptPiece]:
        sound = Sound("the file", self._body.file, max_seconds=MAX_RECORDING_SECONDS)
        pieces = self._transcriber.stream(
            sound,
            language=self._body.language,
            timestamps=self._is_timed,
            temperature=self._body.temperature,
            scored=self._body.response_format == "verbose_json",
            trace=self._trace,
        )
        async with aclosing(pieces):
            async for piece in pieces:
                sound.check_length(piece.progress[1] or 0)  # at once, where the header tells it
                yield piece


def _usage(transcript: Transcript) -> Json:
    return {"type": "duration", "seconds": math.ceil(transcript.duration)}
