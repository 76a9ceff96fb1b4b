"""Transcription: a recording's windows go through the driver together, and come out in order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, repeat

from greenroom.actors.driver.channels import by_turns
from greenroom.actors.driver.driver import Driver
from greenroom.actors.driver.hearing import Hearing
from greenroom.actors.driver.streams import in_order
from greenroom.actors.driver.trace import Trace
from greenroom.actors.driver.wave import Wave
from greenroom.pipeline.prompt.media.audio.source import AudioSource, Sound
from greenroom.pipeline.speech.model import Brief, SpeechModel
from greenroom.pipeline.speech.options import SpeechOptions
from greenroom.pipeline.speech.transcript import Segment, Transcript, TranscriptPiece
from greenroom.pipeline.speech.windows import Window, Windows

# Under way for each decoder: as many windows as this many bytes of their encodings hold, in limits.
_ENCODED_BYTES = 512 << 20
_FEWEST_WINDOWS, _MOST_WINDOWS = 2, 8
_CROWDED_BYTES = 1 << 30  # when there are more recordings than that, each with one window

_TELLING_SECONDS = 3.0  # of speech; less may not tell its language


@dataclass
class _Recording:
    """What its windows have in common."""

    sound: Sound
    brief: Brief  # gains the language of the first window with words
    options: SpeechOptions
    scored: bool
    trace: Trace


class Transcriber:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._recordings = self._windows = 0  # under way
        self._has_room = asyncio.Event()

    @cached_property
    def model(self) -> SpeechModel:
        return SpeechModel(self._driver.spec)

    async def stream(
        self,
        audio: AudioSource | Sound,
        options: SpeechOptions,
        *,
        scored: bool = False,
        trace: Trace | None = None,
    ) -> AsyncGenerator[TranscriptPiece]:
        """With `scored`, the segments are `ScoredSegment`s, at one more step for each window."""
        brief, trace = await asyncio.to_thread(self.model.brief, options), trace or Trace()
        sound = (await asyncio.to_thread(Sound.of, audio)).on_track(options.track)
        sounds = await asyncio.to_thread(sound.channels) if options.split_channels else [sound]
        streams = [self._pieces(_Recording(each, brief, options, scored, trace)) for each in sounds]
        async with aclosing(by_turns(streams) if streams[1:] else streams[0]) as pieces:
            async for piece in pieces:
                yield piece

    async def _pieces(self, recording: _Recording) -> AsyncGenerator[TranscriptPiece]:
        model, sound = self.model, recording.sound
        rate, capacity = model.features.sampling_rate, model.features.window_samples
        total = await asyncio.to_thread(sound.seconds, rate)
        is_timed = recording.options.is_timed or model.config.return_timestamps
        windows = Windows(sound.blocks(rate), rate, capacity, keep_whole=not is_timed)

        segments: list[Segment] = []
        yield TranscriptPiece(segments=[], progress=(0, total))
        async with aclosing(self._hear_all(recording, windows)) as heard:
            async for more, position in heard:
                segments += more
                yield TranscriptPiece(segments=more, progress=(position, total))

        duration = windows.seconds_read
        result = Transcript.of(segments, recording.brief.language, duration=round(duration, 3))
        yield TranscriptPiece(segments=[], progress=(duration, total), result=result)

    async def _hear_all(
        self, recording: _Recording, windows: Windows
    ) -> AsyncGenerator[tuple[list[Segment], float]]:
        """Each window's segments, and its end."""

        waves = chain([Wave()], repeat(Wave()))  # the first text waits for no other

        async def hear(pair: tuple[Window, Window]) -> tuple[list[Segment], float]:
            window, witness = pair
            return await self._hear(recording, next(waves), window, witness), window.end

        pairs = _with_witnesses(iter(windows), recording)
        self._recordings += 1
        try:
            async with aclosing(in_order(hear, pairs, lambda: self._share(recording))) as heard:
                async for each in heard:
                    yield each
        finally:
            self._recordings -= 1

    def _share(self, recording: _Recording) -> int:
        """How many of its windows may be under way. The first must tell the language."""
        if recording.brief.language is None:
            return 1
        each = min(self._windows_in(_ENCODED_BYTES), _MOST_WINDOWS)
        return max(1, each * self._decoders // self._recordings)

    def _windows_in(self, size: int) -> int:
        return max(size // self.model.encoded_bytes, _FEWEST_WINDOWS)

    @property
    def _decoders(self) -> int:
        return len(self._driver.pools[self._driver.spec.decoder_name].members) or 1

    @asynccontextmanager
    async def _room(self) -> AsyncIterator[None]:
        """For a window's encoding. No semaphore, since decoders come and go."""
        while self._windows >= self._windows_in(_CROWDED_BYTES) * self._decoders:
            self._has_room.clear()
            await self._has_room.wait()
        self._windows += 1
        try:
            yield
        finally:
            self._windows -= 1
            self._has_room.set()

    async def _hear(
        self, recording: _Recording, wave: Wave, window: Window, witness: Window
    ) -> list[Segment]:
        context = self._driver, self.model, recording.trace, recording.sound
        hearing = Hearing(*context, wave, window, recording.brief, witness)
        async with self._room():
            reading = await hearing.reading(recording.options, scored=recording.scored)
        if segments := list(reading.segments):
            recording.brief = hearing.brief
        for part in reading.unheard:
            segments += await self._hear(recording, wave, part, witness)
        return segments


def _with_witnesses(
    windows: Iterator[Window], recording: _Recording
) -> Iterator[tuple[Window, Window]]:
    """Each with the one that should tell the language. A talk may open with "Okay" and a pause."""

    def speech(window: Window) -> float:
        return window.voice.certain_seconds

    for first in windows:
        group = [first]
        if recording.brief.language is None and first.voice.stretches:
            following = islice(windows, _MOST_WINDOWS - 1)
            while speech(group[-1]) < _TELLING_SECONDS and (window := next(following, None)):
                group.append(window)
        yield from zip(group, repeat(max(group, key=speech)))
