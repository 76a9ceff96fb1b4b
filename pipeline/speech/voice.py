"""Where somebody speaks, by Silero's voice detector."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from greenroom.kernels.arrays import Array
from greenroom.pipeline.backends.ort.session import OrtSession
from greenroom.pipeline.package.graph import Graph
from greenroom.pipeline.speech.loudness import Loudness, runs

_MODEL = Path(__file__).parent / "silero" / "silero_vad_16k_sequence.onnx"
_RATE, _FRAME, _CONTEXT, _STATE = 16_000, 512, 64, (1, 1, 128)
FRAME_SECONDS = _FRAME / _RATE

# A stretch lasts while its chances are above this. Silero advises 0.5 to begin one, but a false
# alarm costs only time, and a miss costs words.
_MAYBE = 0.3
_CERTAIN = 0.8
_LEAST_EVIDENCE = 0.12  # seconds times chance; the onset of any sound draws a little

# In a recording cleaner than any room, the detector loses whispers and synthetic voices. So it
# gets white noise with this peak, 30 dB below the speech.
_ROOM_TONE = 0.01


class Stretch(NamedTuple):
    start: float
    end: float

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def overlap(self, other: "Stretch") -> float:
        return max(0, min(self.end, other.end) - max(self.start, other.start))


@dataclass(frozen=True)
class Voice:
    """The chance of speech in each frame of some sound. Times are seconds from its start."""

    chances: Array

    @cached_property
    def stretches(self) -> list[Stretch]:
        return [
            Stretch(int(run.start) * FRAME_SECONDS, int(run.stop) * FRAME_SECONDS)
            for run in runs(self.chances > _MAYBE)
            if self.chances[run].sum() * FRAME_SECONDS > _LEAST_EVIDENCE
        ]

    @property
    def pauses(self) -> list[Stretch]:
        """The one after each stretch. The last lasts to the end, and may be empty."""
        ends = [*(each.start for each in self.stretches[1:]), len(self.chances) * FRAME_SECONDS]
        return [Stretch(each.end, end) for each, end in zip(self.stretches, ends, strict=False)]

    @property
    def end(self) -> float:
        return self.stretches[-1].end if self.stretches else 0

    @property
    def certain_seconds(self) -> float:
        return int((self.chances > _CERTAIN).sum()) * FRAME_SECONDS

    def seconds_within(self, span: Stretch) -> float:
        return sum(stretch.overlap(span) for stretch in self.stretches)


class Detector:
    """Follows one recording. Each call but the last must bring whole frames."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._random = np.random.default_rng(0)
        self._context: Array = np.zeros(_CONTEXT, np.float32)
        self._state = dict.fromkeys("hc", np.zeros(_STATE, np.float32))

    def chances(self, samples: Array) -> Array:
        sound = Loudness(samples, self._rate).normalised(samples)  # it misses faint voices
        if self._rate != _RATE:
            places = np.arange(math.ceil(len(sound) * _RATE / self._rate)) * self._rate / _RATE
            sound = np.interp(places, np.arange(len(sound)), sound)
        sound = np.pad(sound, (0, -len(sound) % _FRAME))
        sound += self._random.uniform(-_ROOM_TONE, _ROOM_TONE, len(sound))
        sound = np.concatenate([self._context, sound], dtype=np.float32)
        frames = sliding_window_view(sound, _CONTEXT + _FRAME)[::_FRAME]
        outputs = _session().run({"input": np.ascontiguousarray(frames), **self._state})
        self._context, self._state = sound[-_CONTEXT:], {"h": outputs["hn"], "c": outputs["cn"]}
        return outputs["speech_probs"]


@cache
def _session() -> OrtSession:
    return OrtSession(Graph(_MODEL), threads=1)
