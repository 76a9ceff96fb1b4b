"""The spoken clips in tests/reference/, and recordings made from them."""

import wave
from pathlib import Path

import av
import numpy as np

REFERENCES = Path(__file__).parents[1] / "reference"
RATE = 16000


def clip(name="english.wav"):
    with wave.open(str(REFERENCES / name)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level=0.1):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def beep():
    """With the pitch and the length of a syllable, so that the voice detector finds it."""
    times = np.arange(round(0.2 * RATE)) / RATE
    tone = sum(np.sin(2 * np.pi * 200 * k * times) / k for k in range(1, 8))
    return np.float32(0.1 * tone * np.hanning(len(times)))


def write(path, samples, codec="pcm_s16le", rate=RATE, layout="mono"):
    """In the container that the path's ending names. Every channel gets the samples, or its row."""
    channels = np.resize(samples, (len(av.AudioLayout(layout).channels), samples.shape[-1]))
    frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def music(seconds, seed=0):
    """Plucked major chords, in random keys."""
    times = np.arange(round(0.4 * RATE)) / RATE
    steps = np.random.default_rng(seed).integers(-7, 12, int(seconds / 0.4) + 1)
    partials = [(ratio * k, 1 / k) for ratio in (1, 5 / 4, 3 / 2) for k in range(1, 7)]
    phases = 2 * np.pi * 220 * 2 ** (steps[:, np.newaxis] / 12) * times
    chords = sum(level * np.sin(ratio * phases) for ratio, level in partials)
    plucked = 0.08 * chords * np.exp(-3 * times) * np.minimum(1, 100 * times)
    return np.float32(plucked.ravel()[: round(seconds * RATE)])
