"""Transcription: a recording goes through the driver one window at a time."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property

from greenroom.actors.driver import Driver
from greenroom.pipeline.prompt.sounds import AudioSource, Sound
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.model import SpeechModel, is_doubtful
from greenroom.pipeline.speech.segments import Reading, Segmenter
from greenroom.pipeline.speech.transcript import Segment, Transcript, TranscriptPiece
from greenroom.pipeline.speech.windows import Window, Windows

logger = logging.getLogger(__name__)


class Transcriber:
    """The requests about a window share its media, so the encoder's cache serves all but one."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def stream(
        self, audio: AudioSource | Sound, *, language: str | None = None, timestamps: bool = False
    ) -> AsyncGenerator[TranscriptPiece]:
        model, language = self._model, self._model.checked_language(language)
        rate, capacity = model.features.sampling_rate, model.features.window_samples
        sound = await asyncio.to_thread(Sound.of, audio)
        total = await asyncio.to_thread(sound.seconds, rate)
        windows = Windows(sound.blocks(rate), rate, capacity, keep_whole=not timestamps)

        segments: list[Segment] = []
        yield TranscriptPiece(segments=[], progress=(0, total))
        while window := await asyncio.to_thread(windows.peek):
            reading, spoken = await self._listen(window, language)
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

    async def _listen(self, window: Window, language: str | None) -> tuple[Reading | None, str]:
        model, probed = self._model, None
        if language is None:
            probed = await self._ask(model.probe(window))
            language = model.language(probed)
        answer = await self._ask(model.transcription(window, language))
        if is_doubtful(answer):
            if model.is_invented(answer, probed or await self._ask(model.probe(window))):
                return Reading([], window.seconds), language
        has_ended = answer.finish_reason == "stop"
        return self._segmenter.read(window, answer.tokens, has_ended=has_ended), language

    async def _ask(self, request: Request) -> Result:
        async with aclosing(self._driver.serve(lambda: request)) as pieces:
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
