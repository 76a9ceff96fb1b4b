"""Transcription: a recording goes through the driver one window at a time."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.pipeline.prompt.media.sounds import AudioSource, Sound
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.drafts import TEMPERATURES, Draft, without_loop
from greenroom.pipeline.speech.model import Brief, SpeechModel
from greenroom.pipeline.speech.segments import Reading, Segmenter
from greenroom.pipeline.speech.transcript import ScoredSegment, Segment, Transcript, TranscriptPiece
from greenroom.pipeline.speech.windows import Window, Windows

logger = logging.getLogger(__name__)

# Given noise, a model still writes words. Where the sound is steady, even this belief that nobody
# speaks outweighs them.
_SLIGHT_BELIEF = 0.3


class Transcriber:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @cached_property
    def model(self) -> SpeechModel:
        return SpeechModel(self._driver.spec)

    async def stream(
        self,
        audio: AudioSource | Sound,
        *,
        language: str | None = None,
        timestamps: bool = False,
        temperature: float = 0,
        scored: bool = False,
        trace: Trace | None = None,
    ) -> AsyncGenerator[TranscriptPiece]:
        """With `scored`, the segments are `ScoredSegment`s, at one more step for each window."""
        model, brief, trace = self.model, self.model.brief(language), trace or Trace()
        rate, capacity = model.features.sampling_rate, model.features.window_samples
        sound = await asyncio.to_thread(Sound.of, audio)
        total = await asyncio.to_thread(sound.seconds, rate)
        is_timed = timestamps or model.config.return_timestamps
        windows = Windows(sound.blocks(rate), rate, capacity, keep_whole=not is_timed)

        segments: list[Segment] = []
        yield TranscriptPiece(segments=[], progress=(0, total))
        while window := await asyncio.to_thread(windows.peek):
            hearing = _Hearing(self._driver, model, self._segmenter, trace, window, brief)
            reading = Reading([], window.seconds)
            if draft := await hearing.best_draft(temperature):
                if hearing.is_stuck:
                    if windows.halve(window):
                        continue
                    problem = "%s: the model does not finish %.0f s to %.0f s; words may be missing"
                    logger.warning(problem, sound.name, window.start, window.start + window.seconds)
                    draft = replace(draft, tokens=without_loop(draft.tokens))
                has_ended = draft.tokens[-1] in model.stop_tokens
                reading = self._segmenter.read(window, draft.tokens, has_ended=has_ended)
                if scored:
                    reading = await hearing.scored(reading, draft)
            brief = hearing.brief if reading.segments else brief
            segments += reading.segments
            windows.advance(reading.seconds)
            yield TranscriptPiece(segments=reading.segments, progress=(windows.position, total))

        result = Transcript.of(segments, brief.language, duration=round(windows.position, 3))
        yield TranscriptPiece(segments=[], progress=(windows.position, total), result=result)

    @cached_property
    def _segmenter(self) -> Segmenter:
        tokenizer = self._driver.builder.tokenizer
        assert tokenizer  # SpeechModel has checked
        return self.model.segmenter(tokenizer)


@dataclass
class _Hearing:
    """The requests about a window. They share its media, so the encoder's cache serves the rest."""

    driver: Driver
    model: SpeechModel
    segmenter: Segmenter
    trace: Trace
    window: Window
    brief: Brief
    is_stuck: bool = False  # even the best draft loops, or was cut off in its first span
    _no_speech: float | None = None

    async def best_draft(self, coldest: float) -> Draft | None:
        """None if nobody speaks. A draft that fails is followed by a warmer one, as in Whisper."""
        model, config = self.model, self.model.config
        if await self._is_noise():
            return None
        if self.brief.language is None:
            language = model.language(await self._ask(model.language_probe(self.window)))
            self.brief = replace(self.brief, language=language)

        failed: list[Draft] = []
        for temperature in (coldest, *(t for t in TEMPERATURES if t > coldest)):
            answer = await self._ask(model.transcription(self.window, self.brief, temperature))
            draft = Draft.of(answer, temperature, self.segmenter)
            if not failed and draft.is_guess(config) and await self._is_doubtful():
                return None
            if self._will_do(draft, is_retry=bool(failed)):
                self.is_stuck = not draft.is_finished
                return draft
            if confirmed := next(filter(draft.confirms, failed), None):
                return confirmed
            failed.append(draft)

        # Whisper keeps the last, which is the wildest.
        self.is_stuck = failed[0].is_repetitive(config) or not failed[0].is_finished
        return failed[0]

    async def no_speech(self) -> float:
        if self._no_speech is None:
            probed = await self._ask(self.model.no_speech_probe(self.window))
            self._no_speech = self.model.no_speech(probed)
        return self._no_speech

    async def scored(self, reading: Reading, draft: Draft) -> Reading:
        no_speech = await self.no_speech()
        segments: list[Segment] = [
            ScoredSegment(
                start=segment.start,
                end=segment.end,
                text=segment.text,
                tokens=[token for token in segment.tokens if token not in self.model.stop_tokens],
                seek=round(self.window.start / self.model.features.frame_seconds),
                temperature=draft.temperature,
                avg_logprob=draft.avg_logprob,
                compression_ratio=draft.compression_ratio,
                no_speech_prob=no_speech,
            )
            for segment in reading.segments
        ]
        return replace(reading, segments=segments)

    def _will_do(self, draft: Draft, *, is_retry: bool) -> bool:
        """Short of a loop, a whole recording keeps its greedy tokens, which are transformers'."""
        config = self.model.config
        if draft.is_repetitive(config) or (is_retry and not draft.text):
            return False
        return not draft.is_guess(config) or (self.window.is_whole and not is_retry)

    async def _is_noise(self) -> bool:
        """Amplified, a breath draws confident words, so a faint window is judged without them."""
        loudness = self.window.loudness
        threshold = _SLIGHT_BELIEF if loudness.is_steady else self.model.config.no_speech_threshold
        return (loudness.is_steady or loudness.is_faint) and await self.no_speech() > threshold

    async def _is_doubtful(self) -> bool:
        """Whether there is too little sign of speech for a guess to be kept."""
        threshold = self.model.config.no_speech_threshold
        return self.window.loudness.is_barely_audible or await self.no_speech() > threshold

    async def _ask(self, request: Request) -> Result:
        async with aclosing(self.driver.serve(lambda: request, self.trace)) as pieces:
            [result] = [piece.result async for piece in pieces if piece.result]
        return result
