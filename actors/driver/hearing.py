"""The requests about one window of a recording, from its language to its segments."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy as np

from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.wave import Wave
from greenroom.pipeline.prompt.media.audio.source import Sound
from greenroom.pipeline.request import Request
from greenroom.pipeline.results import Result
from greenroom.pipeline.speech.drafts import TEMPERATURES, Draft, without_loop
from greenroom.pipeline.speech.model import Brief, SpeechModel
from greenroom.pipeline.speech.options import SpeechOptions
from greenroom.pipeline.speech.segments import Reading
from greenroom.pipeline.speech.transcript import ScoredSegment, Segment
from greenroom.pipeline.speech.windows import Window

logger = logging.getLogger(__name__)

# Given noise, a model still writes words. Unless the detector is certain of so many seconds of
# speech, the model's belief that nobody speaks can outweigh them. A lone "no" is that brief, but
# takes the detector higher than a beep does. So the higher its peak, the more belief is needed.
_CERTAIN_SPEECH = 0.2
_PEAKS, _BELIEFS = (0.95, 1.0), (0.3, 0.85)


@dataclass
class Hearing:
    """The encoder runs once for all of them."""

    driver: Driver
    model: SpeechModel
    trace: Trace
    sound: Sound
    wave: Wave  # of the windows that reach the decoder together
    window: Window
    brief: Brief  # gains the language, once that is detected
    witness: Window  # in which to detect it
    _is_stuck: bool = False  # even the best draft loops, or was cut off in its first span
    _no_speech: float | None = None

    async def reading(self, options: SpeechOptions, *, scored: bool) -> Reading:
        window = self.window
        if not window.voice.stretches:
            return Reading([])
        with self.driver.encodings.holding(self.trace.cache_salt + window.digest):
            async with self.wave.joined():
                await self.driver.encode(self.model.prompt_about(window), self.trace)
            if not (draft := await self._best_draft(options.temperature)):
                return Reading([])
            if self._is_stuck:
                if halves := window.halves():
                    return Reading([], halves)
                problem = "%s: the model does not finish %.0f s to %.0f s; words may be missing"
                logger.warning(problem, self.sound.name, window.start, window.end)
                draft = replace(draft, tokens=without_loop(draft.tokens))
            has_ended = draft.tokens[-1] in self.model.stop_tokens
            reading = self.model.segmenter.read(window, draft.tokens, has_ended=has_ended)
            segments = [replace(each, channel=self.sound.channel) for each in reading.segments]
            reading = replace(reading, segments=segments)
            if options.needs_words:
                timed = self.model.timer.timed
                reading = await asyncio.to_thread(timed, reading, draft, window, options)
            return await self._scored(reading, draft) if scored else reading

    async def _best_draft(self, coldest: float) -> Draft | None:
        """None if nobody speaks. A draft that fails is followed by a warmer one, as in Whisper."""
        model, config = self.model, self.model.config
        if await self._is_noise():
            return None
        if self.brief.language is None:
            language = model.language(await self._ask(model.language_probe(self.witness)))
            self.brief = replace(self.brief, language=language)

        failed: list[Draft] = []
        for temperature in (coldest, *(t for t in TEMPERATURES if t > coldest)):
            answer = await self._ask(model.transcription(self.window, self.brief, temperature))
            draft = Draft.of(answer, temperature, model.segmenter)
            if not failed and draft.is_guess(config) and await self._is_doubtful():
                return None
            if self._will_do(draft, is_retry=bool(failed)):
                self._is_stuck = not draft.is_finished
                return draft
            if confirmed := next(filter(draft.confirms, failed), None):
                return confirmed
            failed.append(draft)

        # Whisper keeps the last, which is the wildest.
        self._is_stuck = failed[0].is_repetitive(config) or not failed[0].is_finished
        return failed[0]

    async def _chance_of_no_speech(self) -> float:
        if self._no_speech is None:
            probed = await self._ask(self.model.no_speech_probe(self.window))
            self._no_speech = self.model.no_speech(probed)
        return self._no_speech

    async def _scored(self, reading: Reading, draft: Draft) -> Reading:
        no_speech, stops = await self._chance_of_no_speech(), self.model.stop_tokens
        segments: list[Segment] = [
            ScoredSegment(
                **vars(replace(segment, tokens=[t for t in segment.tokens if t not in stops])),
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
        voice = self.window.voice
        if voice.certain_seconds < _CERTAIN_SPEECH:
            needed = float(np.interp(voice.chances.max(), _PEAKS, _BELIEFS))
            if await self._chance_of_no_speech() > needed:
                return True
        return self.window.loudness.is_faint and await self._is_doubtful()

    async def _is_doubtful(self) -> bool:
        """Whether there is too little sign of speech for a guess to be kept."""
        return await self._chance_of_no_speech() > self.model.config.no_speech_threshold

    async def _ask(self, request: Request) -> Result:
        async with aclosing(self.driver.serve(lambda: request, self.trace)) as pieces:
            [result] = [piece.result async for piece in pieces if piece.result]
        return result
