"""Transcription: a recording goes through the driver one window at a time."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.prompt.media.sounds import AudioSource, Sound
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.model import Impression, SpeechModel, confidence
from greenroom.pipeline.speech.segments import Reading, Segmenter
from greenroom.pipeline.speech.transcript import Segment, Transcript, TranscriptPiece
from greenroom.pipeline.speech.windows import Window, Windows

logger = logging.getLogger(__name__)

# Given noise, a model still writes words, so its belief that nobody speaks has the last say:
# a slight one where the sound is steady, and a firm one where its words are guesses.
_SLIGHT_BELIEF, _FIRM_BELIEF = 0.3, 0.6
_GUESSING = 0.4  # clear speech gets a confidence of about 0.8


class Transcriber:
    """The requests about a window share its media, so the encoder's cache serves all but one."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def stream(
        self,
        audio: AudioSource | Sound,
        *,
        language: str | None = None,
        timestamps: bool = False,
        trace: Trace | None = None,
    ) -> AsyncGenerator[TranscriptPiece]:
        trace = trace or Trace()
        model, language = self._model, self._model.checked_language(language)
        rate, capacity = model.features.sampling_rate, model.features.window_samples
        sound = await asyncio.to_thread(Sound.of, audio)
        total = await asyncio.to_thread(sound.seconds, rate)
        windows = Windows(sound.blocks(rate), rate, capacity, keep_whole=not timestamps)

        segments: list[Segment] = []
        yield TranscriptPiece(segments=[], progress=(0, total))
        while window := await asyncio.to_thread(windows.peek):
            reading, spoken = await self._listen(window, language, trace)
            if reading is None:
                if windows.halve(window):
                    continue
                problem = "%s: the model only repeats itself about %.0f s to %.0f s; left out"
                logger.warning(problem, sound.name, window.start, window.start + window.seconds)
                reading = Reading([], window.seconds)
            language = spoken if reading.segments else language
            segments += reading.segments
            windows.advance(reading.seconds)
            yield TranscriptPiece(segments=reading.segments, progress=(windows.position, total))

        result = Transcript.of(segments, language, duration=round(windows.position, 3))
        yield TranscriptPiece(segments=[], progress=(windows.position, total), result=result)

    async def _listen(
        self, window: Window, language: str | None, trace: Trace
    ) -> tuple[Reading | None, str | None]:
        """What it says, if that can be read, and in which language."""
        nothing, impression = (Reading([], window.seconds), language), None
        if language is None or window.loudness.is_steady:
            impression = await self._probe(window, trace)
            if window.loudness.is_steady and impression.no_speech > _SLIGHT_BELIEF:
                return nothing
            language = language or impression.language

        answer = await self._ask(self._model.transcription(window, language), trace)
        if confidence(answer) < _GUESSING:
            impression = impression or await self._probe(window, trace)
            if impression.no_speech > _FIRM_BELIEF:
                return nothing
        has_ended = answer.finish_reason == "stop"
        return self._segmenter.read(window, answer.tokens, has_ended=has_ended), language

    async def _probe(self, window: Window, trace: Trace) -> Impression:
        return self._model.impression(await self._ask(self._model.probe(window), trace))

    async def _ask(self, request: Request, trace: Trace) -> Result:
        async with aclosing(self._driver.serve(lambda: request, trace)) as pieces:
            [result] = [piece.result async for piece in pieces if piece.result]
        return result

    @cached_property
    def _model(self) -> SpeechModel:
        return SpeechModel(self._driver.spec)

    @cached_property
    def _segmenter(self) -> Segmenter:
        tokenizer = self._driver.builder.tokenizer
        assert tokenizer  # SpeechModel has checked
        return self._model.segmenter(tokenizer)
